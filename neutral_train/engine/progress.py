"""Where a run stands."""

import copy
import math
from collections.abc import Iterator
from dataclasses import asdict, dataclass
from typing import Any

from neutral_train.errors import UsageError
from neutral_train.utils.checks import check_int

LIMITS = ("max_epochs", "max_iters", "max_updates")


@dataclass
class Counters:
    num_iters_completed: int = 0
    num_updates_completed: int = 0
    num_epochs_completed: int = 0
    num_iters_completed_in_epoch: int = 0
    # The iteration under way, or else the last one.
    cur_iter: int = 0
    cur_epoch: int = 0
    inner_iter: int = 0
    ends_epoch: bool = False
    ends_window: bool = True  # It ends with an update.


class Progress(Counters):
    """The counters, and the limits that they run to. An epoch is one pass over the loader."""

    def __init__(
        self,
        max_epochs: int,
        max_iters: int,
        max_updates: int,
        epoch_len: int | None,
        accumulate: int,
    ) -> None:
        super().__init__()
        self.accumulate = check_int("accumulate", accumulate, 1)
        self.num_iters_in_window = 0  # Completed, and waiting for their update.
        self.set_limits(max_epochs, max_iters, max_updates)
        self.epoch_len = epoch_len  # None for a stream with no length.
        self.last_rates: list[float] = []  # Of each optimizer's first group, in the last update.
        self.caveat: str | None = None  # Why going on from here would not be exact.
        # If the last iteration's hooks have not all run: the stage, and those that have.
        self.unfinished: dict[str, Any] | None = None

    def set_limits(self, max_epochs: int = 0, max_iters: int = 0, max_updates: int = 0) -> None:
        given = zip(LIMITS, (max_epochs, max_iters, max_updates), strict=True)
        limits = {name: check_int(name, value) for name, value in given}
        if sum(map(bool, limits.values())) != 1:
            found = " and ".join(f"{name}={value}" for name, value in limits.items() if value)
            raise UsageError(
                f"Set exactly one of max_epochs, max_iters and max_updates, not {found or 'none'}."
            )
        self.max_epochs, self._max_iters, self.max_updates = limits.values()
        self.by_epoch = self.max_epochs > 0

    @property
    def max_iters(self) -> int:
        """Also under `max_updates`, where earlier updates may have had fewer batches."""
        if not self.max_updates:
            return self._max_iters
        at_last_update = self.num_iters_completed - self.num_iters_in_window
        return at_last_update + (self.max_updates - self.num_updates_completed) * self.accumulate

    @property
    def total_iters(self) -> int | None:
        """The length of the whole run, if it is known."""
        if not self.by_epoch:
            return self.max_iters
        if self.epoch_len is None:
            return None
        at_epoch_start = self.num_iters_completed - self.num_iters_completed_in_epoch
        return at_epoch_start + (self.max_epochs - self.num_epochs_completed) * self.epoch_len

    @property
    def total_updates(self) -> int | None:
        if not self.by_epoch:
            return self.max_updates or math.ceil(self.max_iters / self.accumulate)
        return self.epoch_len and self.max_epochs * math.ceil(self.epoch_len / self.accumulate)

    @property
    def total_epochs(self) -> int | None:
        if self.by_epoch:
            return self.max_epochs
        return self.epoch_len and math.ceil(self.max_iters / self.epoch_len)

    @property
    def position(self) -> tuple[int, int, int]:
        return self.cur_iter, self.cur_epoch, self.inner_iter

    @property
    def is_finished(self) -> bool:
        if self.by_epoch:
            return self.num_epochs_completed >= self.max_epochs
        return self.num_iters_completed >= self.max_iters

    @property
    def is_last_iter(self) -> bool:
        if self.by_epoch:
            return self.ends_epoch and self.cur_epoch == self.max_epochs - 1
        return self.cur_iter == self.max_iters - 1

    @property
    def is_last_epoch(self) -> bool:
        if self.by_epoch:
            return self.cur_epoch == self.max_epochs - 1
        if self.epoch_len is None:
            return self.is_last_iter
        return self.cur_iter - self.inner_iter + self.epoch_len >= self.max_iters

    def begin_iter(self) -> None:
        self.cur_iter = self.num_iters_completed
        self.cur_epoch = self.num_epochs_completed
        self.inner_iter = self.num_iters_completed_in_epoch
        self.ends_epoch = self.inner_iter + 1 == self.epoch_len
        # A window never spans a point that a run may end at, so the last one can be short.
        at_limit = self.ends_epoch if self.by_epoch else self.is_last_iter
        self.ends_window = at_limit or self.num_iters_in_window + 1 == self.accumulate

    def complete_iter(self) -> None:
        self.num_iters_completed += 1
        self.num_iters_completed_in_epoch += 1
        self.num_iters_in_window = 0 if self.ends_window else self.num_iters_in_window + 1
        self.num_updates_completed += self.ends_window
        if self.ends_epoch:
            self.complete_epoch()

    def complete_epoch(self) -> None:
        self.num_epochs_completed += 1
        self.num_iters_completed_in_epoch = 0

    def inside_next_window(self, is_under_way: bool) -> Iterator["Progress"]:
        """Yield the counters of each coming iteration that makes no update, up to the next one."""
        ahead = copy.copy(self)
        if is_under_way:
            ahead.complete_iter()
        while not ahead.is_finished:
            ahead.begin_iter()
            if ahead.ends_window:
                return
            yield ahead
            ahead.complete_iter()

    def counts(self) -> tuple[int, int, int, int]:
        """Return what `go_back` takes."""
        iters, in_epoch = self.num_iters_completed, self.num_iters_completed_in_epoch
        return iters, in_epoch, self.num_updates_completed, self.num_epochs_completed

    def go_back(self, counts: tuple[int, int, int, int]) -> None:
        """Undo the counting since then. `cur_iter` stays on the iteration that failed."""
        self.num_iters_completed, self.num_iters_completed_in_epoch = counts[:2]
        self.num_updates_completed, self.num_epochs_completed = counts[2:]

    def state_dict(self) -> dict[str, Any]:
        caveat = self.caveat
        if self.num_iters_in_window:
            caveat = "the file was saved inside an accumulation window, without its gradients."
        notes = {"unfinished": self.unfinished, "caveat": caveat, "last_rates": self.last_rates}
        return asdict(self) | notes

    def load_state_dict(self, state: dict[str, Any]) -> None:
        vars(self).update(state, num_iters_in_window=0, last_rates=state.get("last_rates", []))
