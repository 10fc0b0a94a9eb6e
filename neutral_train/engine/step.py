"""One training step, in the order that every backend follows:

forward, scaled backward, (again while accumulating), unscale, `after_backward`, read the losses and
the gradients' norm, check them, clip, update, zero.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from neutral_train.backend.contracts import Array, Optimizer, Reading, Statistics
from neutral_train.engine.batch_weight import BatchWeight
from neutral_train.engine.guard import Guard, fault_in_losses
from neutral_train.engine.metric_storage import MetricStorage
from neutral_train.engine.objective import TOTAL_LOSS, Objective
from neutral_train.engine.progress import Progress
from neutral_train.utils.checks import check_number


class Clipping:
    def __init__(self, norm: float, value: float) -> None:
        self.norm = check_number("clip_grad_norm", norm)
        self.value = check_number("clip_grad_value", value)


class Step:
    _statistics: Statistics

    def __init__(
        self,
        objective: Objective,
        weigh: BatchWeight,
        optimizer: Optimizer,
        guard: Guard,
        progress: Progress,
        metrics: MetricStorage,
        clipping: Clipping,
        after_backward: Callable[[], None],
    ) -> None:
        self.objective = objective
        self._weigh = weigh
        self._optimizer = optimizer
        self._guard = guard
        self._progress = progress
        self._metrics = metrics
        self.clipping = clipping
        self._after_backward = after_backward
        self._is_open = self.has_ever_run = False
        self._on_host: Any = None  # The last batch, before it was placed.
        self.has_had_a_batch = self.has_begun_update = False  # The loop clears these.
        self._window: list[float] = []  # The weight of each batch since the last update.
        # For a replay: each batch's iteration, itself, and the framework's generators before it.
        self._batches: list[tuple[int, Any, Any]] = []
        self.failed_batches: list[tuple[int, Any, Any]] = []
        self._loss_fault: str | None = None  # The first in the window.

    @property
    def num_skipped(self) -> int:
        return self._guard.num_skipped

    def start(self, statistics: Statistics) -> None:
        self._statistics = statistics
        self._end_window()

    def run(self, batch: Any) -> None:
        """Train on a placed batch, and record its losses."""
        progress, window = self._progress, self._window
        if not self._is_open:
            self._statistics.remember()
            self._is_open = self.has_ever_run = True
        self._batches.append((progress.cur_iter, batch, self.objective.arrays.random_state()))
        losses, own_weight, weight = self._forward(batch)
        window.append(weight)
        share = own_weight and own_weight / self._assumed_weight()
        self._optimizer.backward(losses[TOTAL_LOSS], share * self._scale())
        if progress.ends_window:
            self._update(losses)
        else:
            values = self._optimizer.hold_gradients(_arrays(losses))
            self._note(losses, Reading(values, 0.0, [], []))
            self._guard.check_part(self._loss_fault, progress.cur_iter)

    def _forward(self, batch: Any) -> tuple[dict[str, Array], float, float]:
        """Return the losses, the weight that they are to have, and that of all ranks' batches."""
        losses = self.objective.losses(batch)
        is_one_of_several = self._progress.accumulate > 1
        weight = self._weight_of(batch, self.objective.num_values) if is_one_of_several else 1
        return losses, weight, weight

    def _weight_of(self, batch: Any, num_values: int | None = None) -> float:
        return self._weigh(batch, num_values, self._on_host)

    def _assumed_weight(self) -> float:
        """The window's total is not known yet. Assume equal batches, and correct at the update."""
        if self._weigh.is_summed:
            return 1
        return next(filter(None, self._window)) * self._progress.accumulate

    def _settle(self, factor: float) -> None:
        self._optimizer.settle_gradients(factor)

    def update_if_waiting(self) -> None:
        """Close a window that turned out to be a stream's last."""
        if self._window:
            self._update({})

    def note_batch(self, batch: Any, on_host: Any) -> None:
        """A step of the user's own may be about to train on it."""
        self.has_had_a_batch, self._on_host = True, on_host

    def average_gradients(self) -> None:
        """One process has nothing to average."""

    def give_up_window(self) -> None:
        """After a failure, undo what the batches since the last update have changed."""
        if self._is_open:
            self.failed_batches = self._batches
            self._statistics.restore()
            self._end_window()

    def _scale(self) -> float:
        return 1.0 if self._guard.loss_scale is None else self._guard.loss_scale.value

    def _update(self, losses: Mapping[str, Array]) -> None:
        optimizer, clipping, iteration = self._optimizer, self.clipping, self._progress.cur_iter
        is_mean = any(self._window) and not self._weigh.is_summed
        self._settle((self._assumed_weight() / sum(self._window) if is_mean else 1) / self._scale())
        self._after_backward()
        # The step's only transfer to the host. It also bounds an asynchronous framework's queue.
        reading = optimizer.read(_arrays(losses), self._statistics.watched(), clipping.norm > 0)
        reading = self._note(losses, reading)
        if not any(self._window):
            self._guard.skip_empty(iteration)
        if any(self._window) and self._guard.allows(self._loss_fault, reading, iteration):
            if clipping.norm:
                self._metrics._record("grad_norm", reading.norm, iteration)
                optimizer.clip_by_norm(clipping.norm, reading.norm)
            if clipping.value:
                optimizer.clip_by_value(clipping.value)
            self.has_begun_update = True
            optimizer.step()
        else:
            self._statistics.restore()
            self._metrics._record("skipped_updates", self.num_skipped, iteration, False)
        if self._guard.loss_scale is not None:
            self._metrics._record("loss_scale", self._scale(), iteration, False)
        self._end_window()

    def _note(self, losses: Mapping[str, Array], reading: Reading) -> Reading:
        """Record the losses, and return the reading to judge the update by."""
        numbers = as_numbers(losses, reading.values)
        fault = fault_in_losses(numbers)
        if fault and not self._weight_of(self._batches[-1][1]):  # A mean over no labels.
            self._window[-1] = 0
        self._record(numbers, fault)
        return reading

    def _record(self, numbers: Mapping[str, float], fault: str | None) -> None:
        if not self._window[-1]:
            return
        if fault:  # Not recorded: it would spoil every average.
            self._loss_fault = self._loss_fault or fault
            return
        metrics, iteration = self._metrics, self._progress.cur_iter
        for name, value in numbers.items():
            metrics._record(name, value, iteration)
            metrics._loss_names[name] = None

    def _end_window(self) -> None:
        self._optimizer.zero_gradients()
        self._is_open = False
        self._window.clear()
        self._batches, self._on_host = [], None
        self._loss_fault = None

    def state_dict(self) -> dict[str, Any]:
        return self._guard.state_dict()

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._guard.load_state_dict(state)


def _arrays(losses: Mapping[str, Array]) -> list[Array]:
    return [loss for loss in losses.values() if not isinstance(loss, float)]


def as_numbers(losses: Mapping[str, Array], values: Sequence[float]) -> dict[str, float]:
    read = iter(values)
    return {name: loss if isinstance(loss, float) else next(read) for name, loss in losses.items()}
