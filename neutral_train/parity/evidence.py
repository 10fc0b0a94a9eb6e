"""Everything that a comparison needs to know of the first model. A recording stores this."""

from dataclasses import dataclass, field
from typing import Any

from numpy.typing import NDArray

from neutral_train.parity.report import Divergence
from neutral_train.parity.units import Unit

Values = NDArray[Any]
Weights = dict[str, Values]


@dataclass
class Step:
    """One call of a layer that calls no other. Only the first array of each side is kept."""

    path: str
    type: str
    kind: str
    settings: dict[str, Any]
    input: Values | None
    output: Values | None = None
    floor: float = 0.0  # How far the output moves when every weight moves by a rounding error.


@dataclass
class Pass:
    mode: str  # "eval" or "train".
    is_randomised: bool
    steps: list[Step] = field(default_factory=list)
    order: list[str] = field(default_factory=list)  # Of every layer's first call.
    outputs: list[Values] = field(default_factory=list)
    dropout: list[float] = field(default_factory=list)
    keys: list[list[Any]] = field(default_factory=list)  # Of each dict among the outputs.
    scale: float = 1.0  # What the example was multiplied by.
    floor: float = 0.0


@dataclass
class Training:
    """From the randomised weights, in training mode."""

    loss_name: str  # A named loss, "own" for a function, or "projection".
    targets: list[Any]
    loss: float
    gradients: Weights
    gradient_floors: dict[str, float]
    rate: float
    losses: list[float]  # Before each update.
    changes: Weights  # Of each weight and statistic, over all the updates.
    loss_floor: float
    change_floors: dict[str, float]


@dataclass
class Evidence:
    title: str
    float_type: str
    example: Any
    units: list[Unit]
    weights: Weights
    randomised: Weights
    passes: list[Pass]
    training: Training | None = None
    is_compiled: bool = False
    when_compiled: Divergence | None = None
    notes: list[str] = field(default_factory=list)

    @property
    def probes(self) -> list[Pass]:
        """The passes on random weights and the example itself, one for each mode."""
        return [each for each in self.passes if each.is_randomised and each.scale == 1]
