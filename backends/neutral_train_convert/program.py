"""What the rules produce, and what source code is written from."""

import itertools
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

from neutral_train_convert.graph import Node

PLACEHOLDER = re.compile(r"\b_(?:value|layer)\d+\b")
_numbers = itertools.count()


def new_placeholder(kind: Literal["value", "layer"]) -> str:
    return f"_{kind}{next(_numbers)}"


def renamed(expression: str, names: Mapping[str, str]) -> str:
    """Replace the placeholders that `names` holds."""
    return PLACEHOLDER.sub(lambda match: names.get(match[0], match[0]), expression)


@dataclass(eq=False)
class Value:
    """A tensor. In an f-string it gives a placeholder, which gets its real name later.

    Args:
        rank: Its number of axes, or None where that is unknown.
        is_integer: Whether it holds integers.
        shape: Known for stored weights, and for nothing else.
    """

    rank: int | None = None
    is_integer: bool = False
    shape: tuple[int, ...] | None = None
    _weight: str | None = None  # Its name in the graph.
    _made_by: "tuple[str, list[Value]]" = ("", [])
    _placeholder: str = field(default_factory=lambda: new_placeholder("value"))

    def __str__(self) -> str:
        return self._placeholder


@dataclass(eq=False)
class Layer:
    kind: type
    arguments: dict[str, Any]
    weights: dict[str, str]  # The graph's names, by the layer's own.
    fixed: Mapping[str, float]  # The layer's own weights that stay at a constant.
    placeholder: str = field(default_factory=lambda: new_placeholder("layer"))

    def __str__(self) -> str:
        return self.placeholder


@dataclass(eq=False)
class Statement:
    results: list[Value]
    expression: str
    node: Node
    problem: str | None = None  # Why it cannot be converted.

    def mentions(self) -> list[str]:
        return PLACEHOLDER.findall(self.expression)


@dataclass
class Branch:
    statements: list[Statement]
    returned: str  # An expression.


@dataclass
class Program:
    inputs: dict[str, Value]
    shared: list[Statement]
    branches: list[Branch]  # One, or training's and then evaluation's.
    layers: dict[str, Layer]  # By placeholder.
    weights: dict[str, Value]  # By their names in the graph.
    helpers: list[Callable[..., Any]]
    notes: list[str]

    @property
    def statements(self) -> list[Statement]:
        return [*self.shared, *(each for branch in self.branches for each in branch.statements)]
