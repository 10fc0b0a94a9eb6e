"""Builds a Trainer's schedulers from its arguments, and checks them against the run's length."""

import logging
import math
from collections.abc import Sequence
from typing import Any

from neutral_train.backend.contracts import Optimizer, Rates
from neutral_train.engine.optimizer_setup import is_list
from neutral_train.engine.progress import Progress
from neutral_train.engine.schedule_unit import check_length, counts_epochs
from neutral_train.engine.state import RunState
from neutral_train.engine.stream import length_of
from neutral_train.errors import UsageError
from neutral_train.lr_scheduler import LRWarmupScheduler
from neutral_train.schedules import Constant, Plateau, Schedule
from neutral_train.utils.checks import BadArgument

_log = logging.getLogger("neutral_train")


def build_schedulers(
    given: Any, optimizers: Sequence[Optimizer], progress: Progress, *options: Any
) -> list[LRWarmupScheduler]:
    is_for_any = given is None or isinstance(given, (Schedule, Plateau))
    schedules = given if is_list(given) else [given] * (len(optimizers) if is_for_any else 1)
    if len(schedules) != len(optimizers):
        raise BadArgument(
            f"There are {len(optimizers)} optimizers and {len(schedules)} schedulers. Give a list "
            "with one for each optimizer, in their order, and None for a constant rate.",
            "lr_scheduler",
        )
    pairs = zip(schedules, optimizers, strict=True)
    return [
        _build_scheduler(each, optimizer.rates, progress, *options) for each, optimizer in pairs
    ]


def fit_to_run(state: RunState) -> None:
    """Tell the schedules that have no length of their own how long the run is."""
    for scheduler in state.schedulers:
        scheduler._fit_to_run(state.progress.total_epochs, state.progress.total_updates)


def _build_scheduler(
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


def start_schedules(state: RunState) -> None:
    fit_to_run(state)
    for scheduler, optimizer in zip(state.schedulers, state.optimizers, strict=True):
        _start_schedule(state, scheduler, optimizer.rates)


def _start_schedule(state: RunState, scheduler: LRWarmupScheduler, rates: Rates) -> None:
    progress, schedule = state.progress, scheduler.torch_scheduler
    if state.start_iter == 0:
        if scheduler.chooses_unit:  # The limit may have been changed since.
            scheduler._start_in_unit(counts_epochs(schedule, progress))
        whole_len = length_of(state.stream.loader)
        check_length(schedule, scheduler.by_epoch, scheduler.chooses_unit, progress, whole_len)
    scheduler._check_length()
    scheduler._write(force=rates.attached_scheduler() is not None)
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
