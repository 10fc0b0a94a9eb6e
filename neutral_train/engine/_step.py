"""One training step, in the order that every backend follows:

forward, scaled backward, (again while accumulating), unscale, `after_backward`, read the losses and
the gradients' norm, check them, clip, update, zero.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from neutral_train._checks import check_number
from neutral_train._metrics import MetricStorage
from neutral_train.backend.contracts import Array, Optimizer, Reading, Statistics
from neutral_train.engine._guard import Guard, fault_in_losses
from neutral_train.engine._objective import TOTAL_LOSS, Objective
from neutral_train.engine._progress import Progress
from neutral_train.engine._sample_count import count_samples


class Clipping:
    def __init__(self, norm: float, value: float) -> None:
        self.norm = check_number("clip_grad_norm", norm)
        self.value = check_number("clip_grad_value", value)


class Step:
    _statistics: Statistics

    def __init__(
        self,
        objective: Objective,
        optimizer: Optimizer,
        guard: Guard,
        progress: Progress,
        metrics: MetricStorage,
        clipping: Clipping,
        after_backward: Callable[[], None],
    ) -> None:
        self.objective = objective
        self._optimizer = optimizer
        self._guard = guard
        self._progress = progress
        self._metrics = metrics
        self._clipping = clipping
        self._after_backward = after_backward
        self._is_open = False
        self._window: list[int] = []  # The sample count of each batch since the last update.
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
            self._is_open = True
        self._batches.append((progress.cur_iter, batch, self.objective.arrays.random_state()))
        losses, weight, num_samples = self._forward(batch)
        window.append(num_samples)
        # The window's total is not known yet. Assume equal batches, and correct at the update.
        share = weight / (window[0] * progress.accumulate)
        self._optimizer.backward(losses[TOTAL_LOSS], share * self._scale())
        if progress.ends_window:
            self._update(losses)
        else:
            values = self._optimizer.hold_gradients(_arrays(losses))
            self._note(losses, Reading(values, 0.0, [], []))
            self._guard.check_part(self._loss_fault, progress.cur_iter)

    def _forward(self, batch: Any) -> tuple[dict[str, Array], float, int]:
        """Return the losses, the samples that they are to count for, and the batch's samples."""
        count = count_samples(batch) if self._progress.accumulate > 1 else 1
        return self.objective.losses(batch), count, count

    def _settle(self, factor: float) -> None:
        self._optimizer.settle_gradients(factor)

    def update_if_waiting(self) -> None:
        """Close a window that turned out to be a stream's last."""
        if self._window:
            self._update({})

    def note_batch(self, batch: Any) -> None:
        """A step of the user's own may be about to train on it."""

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
        optimizer, clipping, iteration = self._optimizer, self._clipping, self._progress.cur_iter
        assumed_samples = self._window[0] * self._progress.accumulate
        self._settle(assumed_samples / sum(self._window) / self._scale())
        self._after_backward()
        # The step's only transfer to the host. It also bounds an asynchronous framework's queue.
        reading = optimizer.read(_arrays(losses), self._statistics.watched(), clipping.norm > 0)
        reading = self._note(losses, reading)
        if self._guard.allows(self._loss_fault, reading, iteration):
            if clipping.norm:
                self._metrics._record("grad_norm", reading.norm, iteration)
                optimizer.clip_by_norm(clipping.norm, reading.norm)
            if clipping.value:
                optimizer.clip_by_value(clipping.value)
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
        self._record(numbers, fault_in_losses(numbers))
        return reading

    def _record(self, numbers: Mapping[str, float], fault: str | None) -> None:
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
        self._batches = []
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
