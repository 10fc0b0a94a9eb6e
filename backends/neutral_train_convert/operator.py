"""What a rule sees of a node, and the table of rules."""

import inspect
import re
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, TypeVar

from neutral_train_convert.graph import Node
from neutral_train_convert.program import Layer, Statement, Value

Result = str | Value | Sequence[Value]
Rule = Callable[["Operator"], Result]
AnyRule = TypeVar("AnyRule", bound=Rule)

BUILT_IN: dict[str, Rule] = {}
USERS_RULES: dict[str, Rule] = {}  # Apart, because the built-in ones may be loaded later.
_REQUIRED: Any = object()
_AS_INPUT: Any = object()
# The last four may start with an input's name, as `weight_lr_mult` does.
_HINTS = re.compile(
    r"__\w+__|workspace|cudnn_tune|cudnn_off|num_args|ctx|profiler_scope"
    r"|(\w+_)?(ctx_group|(lr|wd)_mult|force_mirroring|mirror_stage)"
)


class Unsupported(Exception):
    """A rule raises this for what it cannot convert exactly.

    Args:
        message: It follows the operator's name, as in "with a negative axis".
    """


def rule(*names: str) -> Callable[[AnyRule], AnyRule]:
    """Register a function as the rule of some MXNet operators, in place of any other.

    The function takes an `Operator`. It returns a Python expression whose result has the rank of
    the first input, or what `op.result` or `op.results` gave.

    Args:
        *names: The operators' names in the graph. A custom operator is "Custom:its_op_type".

    Example::

        @rule("Custom:swish")
        def swish(op):
            return f"F.silu({op.x})"
    """

    def register(function: AnyRule) -> AnyRule:
        is_ours = function.__module__.startswith(f"{__package__}.rules.")
        (BUILT_IN if is_ours else USERS_RULES).update(dict.fromkeys(names, function))
        return function

    return register


class Operator:
    """One node of a graph. Expressions may use `torch`, `nn`, `F` and `self.training`.

    Attributes come only as numbers or as words that the rule lists, so no text of a graph reaches
    the code. An attribute that the rule never asks for refuses the conversion.

    Attributes:
        inputs: The node's inputs, weights included, in MXNet's order.
    """

    def __init__(self, node: Node, inputs: list[Value], example: Value | None) -> None:
        self.inputs = inputs
        self._node, self._example = node, example
        self._unread = {name for name in node.attributes if not _HINTS.fullmatch(name)}
        self._statements: list[Statement] = []
        self._layers: list[Layer] = []
        self._helpers: list[Callable[..., Any]] = []
        self._notes: list[str] = []

    @property
    def kind(self) -> str:
        """The name under which the rule was registered."""
        return self._node.rule_name

    @property
    def x(self) -> Value:
        """The first input."""
        return self.inputs[0]

    @property
    def device(self) -> str:
        """An expression for the device that the model runs on."""
        return '"cpu"' if self._example is None else f"{self._example}.device"

    def _read(self, name: str, default: Any, parse: Callable[[str], Any]) -> Any:
        self._unread.discard(name)
        text = self._node.attributes.get(name, "None").strip()
        if text == "None":
            if default is _REQUIRED:
                raise Unsupported(f"without {name}")
            return default
        try:
            return parse(text)
        except (ValueError, KeyError, OverflowError):
            raise self.refusal(name) from None

    def refusal(self, *names: str) -> Unsupported:
        """Return the error to raise for these attributes' values.

        Args:
            *names: The attributes that cannot be converted.
        """
        values = (f"{name}={self._node.attributes.get(name)}"[:80] for name in names)
        return Unsupported(f"with {', '.join(values)}")

    def integer(self, name: str, default: Any = _REQUIRED) -> Any:
        """Read an attribute as an int.

        Args:
            name: The attribute's name.
            default: Its value if the node lacks it. Without one, the node is refused.
        """
        return self._read(name, default, lambda text: int(text.removesuffix("L")))

    def number(self, name: str, default: Any = _REQUIRED) -> Any:
        """Read an attribute as a float.

        Args:
            name: The attribute's name.
            default: Its value if the node lacks it. Without one, the node is refused.
        """
        return self._read(name, default, float)

    def flag(self, name: str, default: bool = False) -> bool:
        """Read an attribute as a bool.

        Args:
            name: The attribute's name.
            default: Its value if the node lacks it.
        """
        truths = {"true": True, "1": True, "false": False, "0": False}
        return bool(self._read(name, default, lambda text: truths[text.lower()]))

    def integers(self, name: str, default: Any = _REQUIRED) -> Any:
        """Read an attribute as a tuple, which may hold None. An empty one counts as absent.

        Args:
            name: The attribute's name.
            default: Its value if the node lacks it. Without one, the node is refused.
        """
        return self._tuple(name, default, int)

    def numbers(self, name: str, default: Any = _REQUIRED) -> Any:
        """Like `integers`, for floats.

        Args:
            name: The attribute's name.
            default: Its value if the node lacks it. Without one, the node is refused.
        """
        return self._tuple(name, default, float)

    def _tuple(self, name: str, default: Any, kind: type) -> Any:
        def parse(text: str) -> tuple[Any, ...]:
            words = (word.strip().removesuffix("L") for word in text.strip("([])").split(","))
            return tuple(None if word == "None" else kind(word) for word in words if word)

        values = self._read(name, default, parse)
        return values if values or default is _REQUIRED else default

    def choice(self, name: str, options: Collection[str], default: Any = _REQUIRED) -> Any:
        """Read an attribute as a word.

        Args:
            name: The attribute's name.
            options: The words that the rule converts. Any other refuses the node.
            default: Its value if the node lacks it. Without one, the node is refused.
        """
        return self._read(name, default, {option: option for option in options}.__getitem__)

    def ignore(self, *names: str) -> None:
        """Declare that these attributes change nothing.

        Args:
            *names: The attributes' names.
        """
        self._unread.difference_update(names)

    def result(self, expression: str, rank: Any = _AS_INPUT, is_integer: Any = _AS_INPUT) -> Value:
        """Add a statement to `forward`, and return the tensor that it gives.

        Args:
            expression: Python code.
            rank: A number, or None where it is unknown. By default the first input's.
            is_integer: Whether it holds integers. By default as the first input.
        """
        return self.results(expression, 1, rank, is_integer)[0]

    def results(
        self, expression: str, count: int, rank: Any = _AS_INPUT, is_integer: Any = _AS_INPUT
    ) -> list[Value]:
        """Like `result`, for an expression that gives several tensors.

        Args:
            expression: Python code.
            count: How many it gives.
            rank: As for `result`.
            is_integer: As for `result`.
        """
        first = self.inputs[0] if self.inputs else Value()
        rank = first.rank if rank is _AS_INPUT else rank
        is_integer = first.is_integer if is_integer is _AS_INPUT else is_integer
        made_by = (self.kind, self.inputs)
        values = [Value(rank, is_integer, _made_by=made_by) for _ in range(count)]
        self._statements.append(Statement(values, expression, self._node))
        return values

    def layer(
        self,
        kind: type,
        *args: Any,
        weights: Mapping[str, Value] | None = None,
        fixed: Mapping[str, float] | None = None,
        **kwargs: Any,
    ) -> str:
        """Give the model a layer, and return the expression for it.

        Args:
            kind: A class of `torch.nn`, or one of your own, whose source is copied as by `helper`.
            *args: For the class.
            weights: Inputs that are stored weights, by the layer's names for them.
            fixed: The layer's weights that stay at a constant, with that constant.
            **kwargs: For the class.
        """
        bound = inspect.signature(kind).bind(*args, **kwargs)
        arguments = dict(bound.arguments)
        for name, parameter in bound.signature.parameters.items():
            if parameter.kind in (parameter.VAR_KEYWORD, parameter.VAR_POSITIONAL):
                arguments.update(arguments.pop(name, {}))
        names = {key: value._weight for key, value in (weights or {}).items()}
        if computed := [key for key, name in names.items() if name is None]:
            raise Unsupported(f"with a {computed[0]} that is computed, not stored")
        if not kind.__module__.startswith("torch."):
            self._helpers.append(kind)
        stored = {key: str(name) for key, name in names.items()}
        self._layers.append(Layer(kind, arguments, stored, fixed or {}))
        return str(self._layers[-1])

    def helper(self, function: Callable[..., Any]) -> str:
        """Copy a top-level function's source into the model's file, and return its name.

        Args:
            function: It may use only `torch`, `nn` and `F`.
        """
        self._helpers.append(function)
        return function.__name__

    def note(self, text: str) -> None:
        """Tell the user something about the converted model.

        Args:
            text: A sentence, shown once however many nodes give it.
        """
        self._notes.append(text)
