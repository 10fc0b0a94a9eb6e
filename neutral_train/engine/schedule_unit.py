"""Whether a schedule counts epochs or updates, where the user has not said."""

import math
from collections.abc import Iterator
from contextlib import suppress
from itertools import pairwise
from typing import Any, NamedTuple

from neutral_train.checkpoint.experiment.schedule import describe_schedule
from neutral_train.engine.progress import Progress
from neutral_train.errors import UsageError
from neutral_train.schedules import Schedule

# The names that PyTorch, transformers, MXNet, GluonCV and nt.schedules give to a schedule's length.
_LENGTHS = ("t_max", "total_iters", "total_steps", "num_training_steps", "max_update", "niters")
_PERIODS = ("t_0", "step_size", "step", "milestones", "_milestones")
_KINDS_FOR_UPDATES = ("OneCycleLR", "CyclicLR")
_MOST_EPOCHS = 300  # A longer schedule, for a far shorter run, is no trial of one made for epochs.
_LONGEST_WARMUP = 20  # In epochs.
_FEW = 5  # Steps. A schedule that moves within them is not made for updates.
_MOST_MOVES = 10  # One that would move more often than this, by updates, may be made for epochs.


class _ScheduleShape(NamedTuple):
    onset: float  # The steps after which the rate has plainly moved.
    length: float | None  # Of a schedule that is made to end with the run.
    is_for_updates: bool
    warmup: int


def _settings(node: Any, name: str = "") -> Iterator[tuple[str, Any]]:
    if isinstance(node, dict):
        for key, child in node.items():
            yield from _settings(child, key.lower())
    elif isinstance(node, list):
        for child in node:
            yield from _settings(child, name)
    else:
        yield name, node


def _shape_of(schedule: Any, total_updates: int | None) -> _ScheduleShape:
    settings = list(_settings(describe_schedule(schedule)))
    counts = [(name, value) for name, value in settings if type(value) is int and value > 0]
    lengths = [value for name, value in counts if name in _LENGTHS]
    if total_updates and any(name == "type" and value == "function" for name, value in settings):
        lengths += [value for _, value in counts if abs(value / total_updates - 1) < 0.1]
    onsets: list[float] = [value for name, value in counts if name in _PERIODS]
    onsets += [length / 4 for length in lengths]
    if not onsets:
        onsets += [value / 4 for name, value in counts if "warmup" in name]
        decays = [value for name, value in settings if name == "gamma" and 0 < value < 1]
        onsets += [math.log(0.99) / math.log(gamma) - 1 for gamma in decays]
    names = {name for name, _ in settings}
    is_for_updates = type(schedule).__name__ in _KINDS_FOR_UPDATES or "num_warmup_steps" in names
    warmup, end = _turning_points(schedule, total_updates)
    if not lengths and end and end > 0.9 * (total_updates or 0):
        lengths.append(end)
    # Of several in a row, the first is mostly a short warmup.
    onset = max(lengths) / 4 if len(lengths) > 1 else min(onsets, default=0)
    return _ScheduleShape(onset, max(lengths, default=None), is_for_updates, warmup)


def _turning_points(schedule: Any, updates: int | None) -> tuple[int, int | None]:
    """Return the steps at which the rate peaks and is spent. A function is asked for them."""
    if getattr(schedule, "start_factor", 1) < getattr(schedule, "end_factor", 0):
        return schedule.total_iters, None
    if type(schedule).__name__ != "LambdaLR" or not updates:
        return 0, None
    factors = {}
    with suppress(Exception):  # One that is made for epochs may read a table, which ends.
        for step in sorted({0, *(round(updates ** (n / 256)) for n in range(257))}):
            factors[step] = float(schedule.lr_lambdas[0](step))
    falls = (step for step, later in pairwise(factors) if factors[later] <= factors[step])
    peak = next(falls, 0)
    spent = [step for step in factors if step > peak and factors[step] <= 1e-3 * factors[peak]]
    return peak, min(spent, default=None)


def _num_epochs(progress: Progress) -> int | None:
    """The number of times that a schedule by epochs would move, if that is known."""
    if progress.by_epoch:
        return progress.max_epochs
    return progress.epoch_len and (progress.max_iters - 1) // progress.epoch_len


def counts_epochs(schedule: Any, progress: Progress) -> bool:
    epochs, updates = _num_epochs(progress), progress.total_updates
    if schedule is None or hasattr(schedule, "total_epoch"):
        return True
    if hasattr(schedule, "patience"):  # A plateau takes each new value once, in either unit.
        return progress.by_epoch
    if epochs == 0:
        return False
    if isinstance(schedule, Schedule) and schedule.takes_run_length:
        return progress.max_epochs > 1
    onset, length, is_for_updates, warmup = _shape_of(schedule, updates)
    if length and epochs and updates and _log_distance(length, min(epochs, updates)) < math.log(2):
        return _log_distance(length, epochs) <= _log_distance(length, updates)
    is_for_updates = is_for_updates or warmup > max(epochs or 0, _LONGEST_WARMUP)
    if is_for_updates or (length and updates and _log_distance(length, updates) <= math.log(2)):
        return False
    if epochs is None:  # A stream's epochs may be short, or never end.
        if _FEW < onset < (updates or 0) / _MOST_MOVES:
            raise UsageError(
                f"It is unclear whether the {type(schedule).__name__} schedule counts epochs or "
                "updates, because the data has no length. Pass by_epoch=True or by_epoch=False."
            )
        return onset <= _FEW
    if epochs >= onset:
        return True
    return (length or onset) <= _MOST_EPOCHS and (
        updates is None or updates > 4 * (length or onset)
    )


def _log_distance(length: float, count: int) -> float:
    return abs(math.log(length / count))


def check_length(
    schedule: Any, by_epoch: bool, was_chosen: bool, progress: Progress, whole_len: int | None
) -> None:
    """Refuse a schedule that would stay near its start. `whole_len` is the loader's, unsplit."""
    updates = progress.total_updates
    if schedule is None or not updates or hasattr(schedule, "total_epoch"):
        return
    onset, length, *_ = _shape_of(schedule, updates)
    name, batches = type(schedule).__name__, progress.total_iters or 0
    if not by_epoch and length and length > 1.5 * updates:
        counts = {batches, progress.max_epochs * (whole_len or 0)} - {0}
        if any(abs(length / count - 1) < 0.1 for count in counts):
            raise UsageError(
                f"The {name} schedule is {length} steps long, which is the number of batches. But "
                f"a schedule counts updates, and with accumulation or several ranks this run makes "
                f"{updates}. Make it that long."
            )
    if was_chosen and updates < onset:
        raise UsageError(
            f"The {name} schedule would hardly move in this run of {_num_epochs(progress) or 1} "
            f"epochs and {updates} updates. Shorten it; or if that is meant, say which it counts "
            "with by_epoch=True or by_epoch=False."
        )
