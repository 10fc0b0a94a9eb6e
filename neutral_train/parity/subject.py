"""A live model under comparison: on copies, in float64 if it can, and without dropout."""

from collections.abc import Callable, Mapping
from contextlib import nullcontext
from typing import Any, Protocol, TypeVar

import numpy as np

from neutral_train.backend.patching import attribute
from neutral_train.backend.registry import frameworks
from neutral_train.debug.model_probe import ModelProbe, arrays_in, on_host
from neutral_train.errors import UsageError
from neutral_train.parity.evidence import Evidence, Pass, Step, Values
from neutral_train.parity.units import Unit, units_of
from neutral_train.utils.checks import type_name
from neutral_train.utils.nested import leaves, map_leaves

Result = TypeVar("Result")


class Guide(Protocol):
    """Sees each layer's input and output, and may return other values to go on with."""

    def before(self, step: Step) -> Values | None: ...

    def after(self, step: Step) -> Values | None: ...


def checked_example(example: Any) -> Any:
    example = on_host(example)
    if not arrays_in(example):
        raise UsageError(
            f"example must be the model's input as NumPy arrays, not {type_name(example)}. Give "
            "several inputs in a tuple."
        )
    return example


def has_fractions(leaf: Any) -> bool:
    """Whole numbers are likely to be indices, even in a float array."""
    return (
        isinstance(leaf, np.ndarray)
        and leaf.dtype.kind == "f"
        and bool((leaf != leaf.round()).any())
    )


class Subject:
    units: list[Unit]
    float_type: str

    def __init__(
        self, model: Any, example: Any, modes: tuple[str, ...], loss_fn: Any = None
    ) -> None:
        self.look, self.example, self.modes, self.loss_fn = (
            ModelProbe(model),
            example,
            modes,
            loss_fn,
        )
        self.title = f"{frameworks()[self.look.backend.name].title} {self.look.type_of('')}"
        self.own_type = self.look.model.float_type
        self._spreads = isinstance(example, (tuple, list))
        self.scale = 1.0
        self.key_orders: list[list[Any]] = []
        self._dropout: list[float] = []
        self.failure: Exception | None = None  # Of a plain pass, in every float type.

    @classmethod
    def twin_of(cls, evidence: Evidence, model: Any, loss_fn: Any = None) -> "Subject":
        subject = cls(
            model, evidence.example, tuple(each.mode for each in evidence.probes), loss_fn
        )
        subject.key_orders = [keys for each in evidence.passes for keys in each.keys]
        return subject

    def examine(self, work: Callable[[], Result]) -> Result:
        """Run `work` with the weights born, in the widest type that the model runs in."""
        inspector = self.look.inspector

        def prepared() -> list[Result]:
            with inspector.without_dropout() as self._dropout:
                self.failure = self._first_passes()
            if self.failure is not None and self.float_type == "float64":
                return []
            # Deferred sizes are known now, and outside that scope the dropout rates are real.
            self.descriptions = {path: self.look.describe(path) for path in self.look.layers}
            self.units = units_of(self.look)
            with inspector.without_dropout() as self._dropout:
                return [work()]

        for self.float_type in ("float64", "float32"):
            if done := self.look.aside(prepared, self.float_type, self.loss_fn):
                break
        return done[0]

    def _first_passes(self) -> Exception | None:
        look = self.look
        before = look.weights()
        failure = None
        for mode in self.modes:
            try:
                self._call_in_either_way(mode)
            except Exception as error:
                failure = failure or error
        born = [name for name in look.model.state() if name not in before]
        fresh = {
            n: np.full_like(w, n.endswith("var"))
            for n, w in look.weights().items()
            if n in born and "running_" in n
        }
        look.load(before | fresh)  # The training pass has moved the statistics.
        return failure

    def _call_in_either_way(self, mode: str) -> None:
        try:
            self.outputs(mode)
        except TypeError as error:  # A tuple may be one argument, and a dict may be keywords.
            if not isinstance(self.example, (tuple, list, dict)):
                raise
            self._spreads = not self._spreads
            try:
                self.outputs(mode)
            except Exception:
                self._spreads = not self._spreads
                raise error from None

    def forward(self) -> Any:
        inputs = self.look.place(map_leaves(self._scaled, self.example))
        args, kwargs = [inputs], dict[str, Any]()
        if self._spreads:
            args, kwargs = ([], inputs) if isinstance(inputs, dict) else (inputs, {})
        return self._in_order(self.look.model.forward(*args, **kwargs))

    def _scaled(self, leaf: Any) -> Any:
        return leaf * self.scale if self.scale != 1 and has_fractions(leaf) else leaf

    def _in_order(self, node: Any) -> Any:
        """Outputs are compared by position, so a dict gets the order of the first model's."""
        if isinstance(node, Mapping):
            keys = next((keys for keys in self.key_orders if set(keys) == set(node)), None)
            if keys is None:
                self.key_orders.append(keys := list(node))
            return node if list(node) == keys else {key: self._in_order(node[key]) for key in keys}
        return type(node)(map(self._in_order, node)) if type(node) in (list, tuple) else node

    def outputs(self, mode: str, compiled: str | None = None, scale: float = 1.0) -> list[Values]:
        inspector = self.look.inspector
        scope = nullcontext() if compiled is None else inspector.compiling(compiled)
        with inspector.mode(mode == "train", False), scope, attribute(self, "scale", scale):
            return arrays_in(self.forward())

    def trace(
        self, found: Pass, guide: Guide | None = None, then: Callable[[Any], None] | None = None
    ) -> Pass:
        """Fill `found` with one pass. `then` gets the native outputs, with gradients recorded."""
        inspector, entered = self.look.inspector, []

        def around(path: str, forward: Callable[..., Any], args: Any, kwargs: Any) -> Any:
            entered.append(path)
            count = len(entered)
            step = Step(
                path, self.look.type_of(path), *self.descriptions[path], self._first((args, kwargs))
            )
            if guide is not None:
                args, kwargs = self._forced((args, kwargs), step.input, guide.before(step))
            output = forward(*args, **kwargs)
            if len(entered) > count:
                return output
            step.output = self._first(output)
            found.steps.append(step)
            return output if guide is None else self._forced(output, step.output, guide.after(step))

        self._dropout.clear()
        self.scale = found.scale
        try:
            with inspector.mode(found.mode == "train", then is not None):
                with inspector.intercepting(around, split=True):
                    output = self.forward()
                found.outputs, found.dropout = arrays_in(output), list(self._dropout)
                if then is not None:
                    then(output)
        finally:
            found.order, found.keys = list(dict.fromkeys(entered)), list(self.key_orders)
            self.scale = 1.0
        return found

    def _first(self, tree: Any) -> Values | None:
        first = next((leaf for leaf in leaves(tree) if self.look.arrays.is_array(leaf)), None)
        return None if first is None else on_host(first)

    def _forced(self, tree: Any, held: Values | None, wanted: Values | None) -> Any:
        """Give the first array other values. Adding the difference lets gradients pass."""
        if wanted is None or held is None or held.dtype.kind != "f":
            return tree
        with np.errstate(invalid="ignore"):
            difference = np.nan_to_num(wanted - held, posinf=0, neginf=0).astype(held.dtype)
        if not difference.any():
            return tree
        arrays = self.look.arrays
        first = next(leaf for leaf in leaves(tree) if arrays.is_array(leaf))
        moved = first + arrays.from_numpy(difference, arrays.device_of(first))
        return map_leaves(lambda leaf: moved if leaf is first else leaf, tree)
