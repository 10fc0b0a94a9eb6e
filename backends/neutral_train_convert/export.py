"""A model as a graph of operators: what MXNet gives to be converted."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from numpy.typing import NDArray

Shape = tuple[int, ...]
Values = Mapping[str, NDArray[Any]]
ExampleInput = Shape | NDArray[Any]  # A shape stands for random values.


@dataclass
class Export:
    """Weights go by their names in the graphs."""

    origin: str  # For messages.
    graphs: dict[str, str]  # Symbol JSON for "train" and "eval", or only one for both.
    weights: dict[str, NDArray[Any]]
    inputs: list[str] = field(default_factory=list)  # In the order of the call, where known.
    ranks: dict[str, int] = field(default_factory=dict)  # Of the inputs, where known.
    structures: dict[str, Any] = field(default_factory=dict)  # Nested output numbers; -1 is None.
    known_as: dict[str, list[str]] = field(default_factory=dict)  # A weight's names in checkpoints.
    frozen: set[str] = field(default_factory=set)
    constants: set[str] = field(default_factory=set)
    notes: list[str] = field(default_factory=list)
    block: Any = None  # The live block that was traced, if any.

    def note_factor(self, weight: str, key: str, factor: float) -> None:
        """`key` is "lr_mult" or "wd_mult"."""
        note = f"Some weights have their own {key}. In PyTorch that is a group of the optimizer."
        if key == "lr_mult" and factor == 0:
            self.frozen.add(weight)
        elif factor != 1 and note not in self.notes:
            self.notes.append(note)
