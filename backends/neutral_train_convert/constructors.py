"""Writes the calls that build layers, and the `__init__` of a block's class."""

import inspect
from collections.abc import Mapping, Sequence
from typing import Any

from neutral_train_convert.blocks import Subgraph
from neutral_train_convert.formatting import INDENT, definition, lines_of, parse
from neutral_train_convert.names import Namespace, kind_word
from neutral_train_convert.program import Layer

SUPER = f"{2 * INDENT}super().__init__()"
_WIDTHS = ("in_channels", "out_channels", "in_features", "out_features", "num_features")
# What `nn.LSTM` and its kin take through *args, where no signature shows it.
_HIDDEN_DEFAULTS = {"num_layers": 1, "dropout": 0, "bidirectional": False}


def assignment(name: str, expression: str) -> list[str]:
    return lines_of(f"self.{name} = ", parse(expression), 2)


def construction(layer: Layer, variables: Mapping[str, str] | None = None) -> str:
    """Leave defaults out. `variables` holds names to write in place of some arguments."""
    parameters, words = inspect.signature(layer.kind).parameters, []
    for name, value in layer.arguments.items():
        known = parameters.get(name)
        default = known.default if known else _HIDDEN_DEFAULTS.get(name, inspect.Parameter.empty)
        text = (variables or {}).get(name, repr(value))
        is_first = len(layer.arguments) == 1 and list(parameters)[:1] == [name]
        if known and (default is inspect.Parameter.empty or is_first):
            words.append(text)
        elif value != default or name in (variables or {}):
            words.append(f"{name}={text}")
    prefix = "nn." if layer.kind.__module__.startswith("torch.") else ""
    return f"{prefix}{layer.kind.__name__}({', '.join(words)})"


class BlockClass:
    """Its parameters are whatever differs between the subgraphs' layers."""

    def __init__(self, subgraphs: Sequence[Subgraph], classes: Namespace) -> None:
        self.subgraphs, first = subgraphs, subgraphs[0]
        self.name = classes.claim(f"{_shape_word(first)}Block")
        attributes, arguments = Namespace.of_a_module(), Namespace.of_a_function([])
        self.layer_names = [
            attributes.claim(kind_word(each.kind), numbered=True) for each in first.layers
        ]
        self._parameters: dict[tuple[Any, ...], str] = {}  # By their values in the subgraphs.
        self._variables: list[dict[str, str]] = []
        for n, layer_name in enumerate(self.layer_names):
            self._variables.append({})
            for key in first.layers[n].arguments:
                values = tuple(each.layers[n].arguments[key] for each in subgraphs)
                if len(set(map(repr, values))) > 1:
                    column = (key in _WIDTHS or key == "groups" or key, *values)
                    if column not in self._parameters:
                        wanted = self._parameter_name(key, layer_name)
                        self._parameters[column] = arguments.claim(wanted)
                    self._variables[-1][key] = self._parameters[column]

    def _parameter_name(self, key: str, layer_name: str) -> str:
        if key not in _WIDTHS:
            return key if key not in self._parameters.values() else f"{layer_name}_{key}"
        is_input = key.startswith(("in_", "num_")) and layer_name == self.layer_names[0]
        return (
            "in_channels" if is_input else f"{layer_name}_{'in' if key[0] == 'i' else 'channels'}"
        )

    def _ordered(self) -> list[tuple[tuple[Any, ...], str]]:
        return sorted(self._parameters.items(), key=lambda item: item[0][0] is not True)

    def construction(self, number: int) -> str:
        words = (
            f"{column[1 + number]!r}" if column[0] is True else f"{name}={column[1 + number]!r}"
            for column, name in self._ordered()
        )
        return f"{self.name}({', '.join(words)})"

    def init_method(self) -> list[str]:
        parameters = (
            f"{name}: {' | '.join(sorted({type(value).__name__ for value in column[1:]}))}"
            for column, name in self._ordered()
        )
        lines = [*definition("__init__", parameters, "None"), SUPER]
        layers = zip(self.layer_names, self.subgraphs[0].layers, self._variables, strict=True)
        for name, layer, variables in layers:
            lines += assignment(name, construction(layer, variables))
        return lines


def _shape_word(subgraph: Subgraph) -> str:
    words = {"add": "Residual", "Plus": "Residual", "Concat": "Branching", "mul": "Gated"}
    kinds = (each.node.op for each in reversed(subgraph.statements) if len(each.node.inputs) > 1)
    return next(
        (word for kind in kinds for part, word in words.items() if part in kind), "Repeated"
    )
