"""A model as a graph of operators: what one backend gives another to convert."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from numpy.typing import NDArray

Shape = tuple[int, ...]
Values = Mapping[str, NDArray[Any]]


@dataclass
class Export:
    """Weights go by their names in the graphs."""

    origin: str  # For messages.
    graphs: dict[str, str]  # Symbol JSON for "train" and "eval", or only one for both.
    weights: dict[str, NDArray[Any]]
    inputs: list[str] = field(default_factory=list)  # In the order of the call, where known.
    ranks: dict[str, int] = field(default_factory=dict)  # Of the inputs, where known.
    structures: dict[str, Any] = field(
        default_factory=dict
    )  # Outputs' numbers, nested; -1 is None.
    known_as: dict[str, list[str]] = field(default_factory=dict)  # A weight's names in checkpoints.
    frozen: set[str] = field(default_factory=set)
    constants: set[str] = field(default_factory=set)
    notes: list[str] = field(default_factory=list)

    def note_factor(self, weight: str, key: str, factor: float) -> None:
        """`key` is "lr_mult" or "wd_mult"."""
        note = f"Some weights have their own {key}. In PyTorch that is a group of the optimizer."
        if key == "lr_mult" and factor == 0:
            self.frozen.add(weight)
        elif factor != 1 and note not in self.notes:
            self.notes.append(note)


class GraphRunner(ABC):
    """The original framework's part in a conversion."""

    @abstractmethod
    def export(
        self, model: Any, origin: str, shapes: Sequence[Shape]
    ) -> tuple[Export, list[Shape]]:
        """Trace a live model. Return the input shapes too, which are guessed if none is given."""

    @abstractmethod
    def guess_shapes(self, export: Export, inputs: Sequence[str]) -> list[Shape] | None:
        """Return small input shapes that the graphs accept, if there are any among the usual."""

    @abstractmethod
    def outputs(self, graph: str, values: Values, training: bool, float_type: str) -> list[Any]:
        """Leave nothing to chance. An output that depends on the order of equal values is None."""

    @abstractmethod
    def gradients(
        self, graph: str, values: Values, weighting: Sequence[Any], float_type: str
    ) -> Values | None:
        """Differentiate the weighted sum of the training outputs, unless the framework cannot."""

    @abstractmethod
    def has_a_faulty_backward(self, graph: str) -> bool:
        """Whether `gradients` is known not always to give the derivative of `outputs`."""


class Converter(ABC):
    """The receiving framework's part."""

    @abstractmethod
    def read(self, symbol_file: Path, params_file: Path) -> Export: ...

    @abstractmethod
    def check_is_free(self, folder: Path) -> None:
        """Raise if `write` would replace a file."""

    @abstractmethod
    def write(self, export: Export, inputs: Sequence[Any], folder: Path, verify: bool) -> str:
        """Convert, verify and write the files. `inputs` are shapes or arrays. Return a report."""
