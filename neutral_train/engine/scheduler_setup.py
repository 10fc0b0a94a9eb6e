"""Builds a Trainer's scheduler from its arguments, and checks it against the run's length."""

import logging
import math
from typing import Any

from neutral_train.backend.contracts import Rates
from neutral_train.engine.progress import Progress
from neutral_train.engine.schedule_unit import check_length, counts_epochs
from neutral_train.engine.state import RunState
from neutral_train.engine.stream import length_of
from neutral_train.errors import UsageError
from neutral_train.lr_scheduler import LRWarmupScheduler
from neutral_train.schedules import Constant

_log = logging.getLogger("neutral_train")


def build_scheduler(
    schedule: Any, rates: Rates, progress: Progress, by_epoch: bool | None, *warmup: Any
) -> LRWarmupScheduler:
    if isinstance(schedule, LRWarmupScheduler):
        if warmup[0]:
            raise UsageError("lr_scheduler has a warmup of its own: leave warmup_t out.")
        schedule._attach(rates)
        return schedule
    if (attached := rates.attached_scheduler()) is not None:
        if schedule is not None and schedule is not attached:
            raise UsageError(
                "The optimizer already has a scheduler, and lr_scheduler is another. Keep one."
            )
        schedule, by_epoch = attached, False
    updates_per_epoch = progress.epoch_len and math.ceil(progress.epoch_len / progress.accumulate)
    unit = counts_epochs(schedule, progress) if by_epoch is None else by_epoch
    scheduler = LRWarmupScheduler(schedule, unit, updates_per_epoch, *warmup, optimizer=rates)
    scheduler.chooses_unit = by_epoch is None
    return scheduler


def start_schedule(state: RunState) -> None:
    scheduler, progress, schedule = state.scheduler, state.progress, state.scheduler.torch_scheduler
    if state.start_iter == 0:
        if scheduler.chooses_unit:  # The limit may have been changed since.
            scheduler._start_in_unit(counts_epochs(schedule, progress))
        whole_len = length_of(state.stream.loader)
        check_length(schedule, scheduler.by_epoch, scheduler.chooses_unit, progress, whole_len)
    scheduler._write(force=state.optimizers[0].rates.attached_scheduler() is not None)
    if scheduler.chooses_unit and not isinstance(schedule, Constant | None):
        unit = "epoch" if scheduler.by_epoch else "update"
        _log.info("The schedule moves after each %s. To choose, pass by_epoch.", unit)
    if scheduler.warmup_by_epoch or not scheduler.chooses_unit:
        _warn_of_chosen_unit(scheduler, progress)


def _warn_of_chosen_unit(scheduler: LRWarmupScheduler, progress: Progress) -> None:
    planned = scheduler._clock.total_steps
    if scheduler.by_epoch and 0 < 2 * progress.max_epochs < planned:
        _log.warning(
            "The schedule is made for %d steps, but moves once an epoch, so %d times. To move "
            "it at each update, pass by_epoch=False.",
            *(planned, progress.max_epochs),
        )
    moves = scheduler.by_epoch and not isinstance(scheduler.torch_scheduler, Constant | None)
    needs_epochs = moves or (scheduler.warmup_by_epoch and scheduler.warmup_t > 0)
    may_have_none = progress.epoch_len is None or progress.epoch_len >= progress.max_iters
    if needs_epochs and not progress.by_epoch and may_have_none:
        _log.warning(
            "The schedule counts epochs, so it moves only when a pass over the data ends, and "
            "that %s within max_iters. To count updates, pass by_epoch=False and "
            "warmup_by_epoch=False.",
            "may not happen" if progress.epoch_len is None else "does not happen",
        )
