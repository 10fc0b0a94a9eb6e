"""The roles around an optimizer."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from neutral_train.backend.contracts.arrays import Array
from neutral_train.backend.contracts.model import Statistics
from neutral_train.errors import UsageError


class Rates(ABC):
    """An optimizer's learning rates, one for each group of parameters.

    Attributes:
        native: The native optimizer.
    """

    native: Any

    @abstractmethod
    def get_rates(self) -> list[float]:
        """Return the rates of the next update."""

    @abstractmethod
    def set_rates(self, rates: Sequence[float]) -> None:
        """Set the rates of the next update.

        Args:
            rates: One for each group, in order.
        """

    def attached_scheduler(self) -> Any:
        """Return the native scheduler that the optimizer itself steps at each update, if any."""
        return None

    def hand_back(self) -> None:  # noqa: B027
        """Let the attached scheduler decide again, until the next `set_rates`."""


class Reading(NamedTuple):
    """What a step reads from the device: its losses and its gradient norm.

    Args:
        values: Those of the scalars.
        norm: That of all gradients together.
        bad_gradients: The parameters whose gradient is not finite.
        bad_watched: The watched arrays that are not finite.
        reached: For a sharded model, a checksum of which parameters have a gradient. `norm` is then
            this rank's part: the squares add up.
    """

    values: list[float]
    norm: float
    bad_gradients: list[str]
    bad_watched: list[str]
    reached: int = 0

    @classmethod
    def from_norms(
        cls,
        values: list[float],
        norm: float,
        norms: Sequence[float],
        gradient_names: Iterable[str],
        watched_names: Iterable[str],
    ) -> "Reading":
        """Find the arrays that are not finite from their norms.

        Args:
            values: Those of the scalars.
            norm: That of all gradients together.
            norms: That of each gradient and then of each watched array, or its square.
            gradient_names: The parameters that have a gradient. Read only if a norm is bad.
            watched_names: The names of the watched arrays.
        """
        if math.isfinite(sum(norms)):
            return cls(values, norm, [], [])
        remaining = iter(norms)
        bad_gradients, bad_watched = (
            [name for name in names if not math.isfinite(next(remaining))]
            for names in (gradient_names, watched_names)
        )
        return cls(values, norm, bad_gradients, bad_watched)


class Optimizer(ABC):
    """Gradients and the update. A parameter that got no gradient is left entirely alone.

    Attributes:
        native: What the user sees as `trainer.optimizer`.
        rates: Its learning rates.
        kind: The update rule's name. State is only loaded into the same kind.
        takes_closure: Whether the core should call `step_with_closure` in place of `step`.
        skips_on_device: Whether the weights are good even before a bad update has been read.
            Otherwise `step_unread` is used only where a bad update ends the run.
    """

    native: Any
    rates: Rates
    kind: str
    takes_closure = skips_on_device = False

    @abstractmethod
    def backward(self, loss: Array, factor: float) -> None:
        """Compute the gradients of `factor * loss`.

        Args:
            loss: A scalar.
            factor: The batch's share times the loss scale. With 0, even a NaN must add nothing.
        """

    @abstractmethod
    def hold_gradients(self, scalars: Sequence[Array]) -> list[float]:
        """Keep the gradients for the next `backward` to add to, and return `scalars` as floats.

        Args:
            scalars: The batch's losses.
        """

    @abstractmethod
    def settle_gradients(self, factor: float) -> None:
        """Leave `factor` times the sum of all backward passes where the framework keeps it.

        Args:
            factor: It undoes the loss scale, or clips. It is often 1.
        """

    @abstractmethod
    def read(
        self, scalars: Sequence[Array], watched: Mapping[str, Array], clipping: bool
    ) -> Reading:
        """Measure everything in one transfer to the host. Errors of queued work surface here.

        Args:
            scalars: The losses. Where a `GradSync` carries them, it is their matrix, read by rows.
            watched: Further arrays to check for NaN and infinity.
            clipping: Whether the norm is needed. Otherwise it need only show that it is finite.
        """

    def clip_by_norm(self, max_norm: float, norm: float) -> None:
        """Scale the gradients by min(1, max_norm / (norm + 1e-6)).

        Args:
            max_norm: The limit.
            norm: The gradient norm that `read` gave.
        """
        self.settle_gradients(min(1.0, max_norm / (norm + 1e-6)))

    @abstractmethod
    def clip_by_value(self, limit: float) -> None:
        """Clamp each element of each gradient.

        Args:
            limit: The largest magnitude.
        """

    @abstractmethod
    def step(self) -> None:
        """Update the weights, by calling the `step` of `native` if it has one."""

    def may_step_unread(self) -> bool:
        """Whether `step_unread` may be of use in this run: the host can run ahead of the device."""
        return False

    def step_unread(
        self,
        scalars: Sequence[Array],
        checked: Sequence[Array],
        statistics: Statistics,
        max_norm: float,
        max_value: float,
    ) -> Callable[[], Reading] | None:
        """Queue `read`, the clipping and `step`, and wait for none of it.

        Args:
            scalars: What `read` takes.
            checked: Those of the losses that must be finite, as the gradients must.
            statistics: The model's.
            max_norm, max_value: The limits for clipping, or 0.

        Returns:
            A function that waits for the reading, which the core calls before the next step. After
            a bad one, weights, state and statistics are as they were. Or None, with nothing done,
            if this update must be read first.
        """
        return None

    def step_with_closure(self, loss: float, evaluate: Callable[[], float]) -> None:
        """Update the weights by a rule that may need the gradients at other weights too.

        Args:
            loss: The loss at the present weights, whose gradients are in place.
            evaluate: Puts new gradients in place, and returns their loss. If it raises, the
                weights and the state must go back to what they were.
        """
        self.step()

    def parameters(self) -> list[Any]:
        """Return the native parameters that it updates. Needed for several optimizers."""
        raise UsageError("This backend trains with one optimizer.")

    def take_gradients(self) -> dict[str, Array]:
        """Remove the gradients, and return them. Needed for several optimizers."""
        raise UsageError("This backend trains with one optimizer.")

    def add_gradients(self, gradients: Mapping[str, Array]) -> None:
        """Add to the gradients, as an earlier `backward` would have.

        Args:
            gradients: What `take_gradients` returned.
        """
        raise UsageError("This backend trains with one optimizer.")

    @abstractmethod
    def zero_gradients(self) -> None:
        """Forget all gradients, also the accumulated ones."""

    @abstractmethod
    def state(self) -> dict[str, Any]:
        """Return state, never settings. "parameters" maps each name to its slots."""

    @abstractmethod
    def state_names(self) -> set[str]:
        """Return the names that "parameters" may hold."""

    @abstractmethod
    def load_state(self, state: Mapping[str, Any]) -> None:
        """Take what `state` returned, with NumPy arrays in place of native ones.

        Args:
            state: Its "parameters" are among `state_names`.
        """

    @property
    def portable_kind(self) -> str:
        """The rule of `nt.optim` that this one's state converts to."""
        return self.kind

    def adam_betas(self) -> Sequence[float] | None:
        """Return the betas, if the rule has any."""
        return None

    def from_portable_state(self, slots: dict[str, Any], rate: float, step: int) -> dict[str, Any]:
        """Return what `load_state` takes, given another backend's optimizer state.

        Args:
            slots: Each parameter's state by name, as `nt.optim` has it.
            rate: The learning rate of the last update.
            step: The number of updates so far.
        """
        return {"parameters": slots, "shared": {}, "groups": []}


class Clock(ABC):
    """A schedule and its position. It computes rates, and leaves setting them to the core.

    A clock has no state to save: the core rewinds it and plays the same steps again. The core
    keeps it for as long as the optimizer lives, so it must refer to that one only weakly.

    Attributes:
        base_rates: The rate of each group before any schedule.
        needs_metric: True for a plateau schedule.
        total_steps: The length of a schedule that is built for the whole of a run, else 0.
        lacks_length: True while it needs a length from `fit_to_run`.
    """

    base_rates: list[float]
    needs_metric = False
    total_steps = 0
    lacks_length = False

    def fit_to_run(self, length: int | None) -> None:  # noqa: B027
        """Take the run's length, if the schedule has none of its own.

        Args:
            length: The steps that the run will make, if that is known.
        """

    @abstractmethod
    def rates(self) -> list[float]:
        """Return the rate of each group at this position."""

    @abstractmethod
    def advance(self, metric: float | None) -> None:
        """Move one step on. A clock that needs a metric and gets none keeps its rates.

        Args:
            metric: A new value of the monitored metric, if there is one.
        """

    @abstractmethod
    def rewind(self) -> None:
        """Go back to the position that the clock was made at."""
