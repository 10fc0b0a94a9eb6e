"""Everything that a comparison needs to know of the reference model, `a`. A recording stores it.

A *noise floor* is how far a result moves when every weight moves by a rounding error.
"""

from dataclasses import dataclass, field
from typing import Any

from numpy.typing import NDArray

from neutral_train.parity.layers import WeightedLayer
from neutral_train.parity.report import Divergence

Values = NDArray[Any]
Weights = dict[str, Values]


@dataclass
class LayerCall:
    """One call of a layer that calls no other, with its first input and its first output."""

    path: str
    type: str
    kind: str
    settings: dict[str, Any]
    input: Values | None
    output: Values | None = None
    noise_floor: float = 0.0


@dataclass
class ForwardPass:
    """The activations of one forward pass. `ModelRunner.trace` fills it."""

    mode: str  # "eval" or "train".
    is_randomised: bool  # It runs on `Reference.random_weights`.
    calls: list[LayerCall] = field(default_factory=list)
    order: list[str] = field(default_factory=list)  # Of every layer's first call.
    outputs: list[Values] = field(default_factory=list)
    dropout: list[float] = field(default_factory=list)  # The rate of each call.
    keys: list[list[Any]] = field(default_factory=list)  # Of each dict among the outputs.
    scale: float = 1.0  # What the example was multiplied by.
    noise_floor: float = 0.0

    def empty_copy(self) -> "ForwardPass":
        return ForwardPass(self.mode, self.is_randomised, scale=self.scale)


@dataclass
class TrainingRecord:
    """The loss, the gradients and a few SGD updates, from the random weights in training mode."""

    loss_name: str  # A named loss, "own" for a function, or "projection".
    targets: list[Any]
    loss: float
    gradients: Weights
    gradient_floors: dict[str, float]
    lr: float = 0.0
    losses: list[float] = field(default_factory=list)  # Before each update.
    changes: Weights = field(default_factory=dict)  # Of each weight and statistic, in total.
    loss_floor: float = 0.0
    change_floors: dict[str, float] = field(default_factory=dict)


@dataclass
class Reference:
    """The reference model's layers, weights and results on the example."""

    title: str
    float_type: str
    example: Any
    layers: list[WeightedLayer]
    weights: Weights
    random_weights: Weights
    passes: list[ForwardPass] = field(default_factory=list)
    training: TrainingRecord | None = None
    is_compiled: bool = False
    compiled_divergence: Divergence | None = None  # From itself, run layer by layer.
    notes: list[str] = field(default_factory=list)
    modes_with_draws: list[str] = field(default_factory=list)  # They have no passes.

    @property
    def random_passes(self) -> list[ForwardPass]:
        """The passes on random weights and the unscaled example, one for each mode."""
        return [each for each in self.passes if each.is_randomised and each.scale == 1]
