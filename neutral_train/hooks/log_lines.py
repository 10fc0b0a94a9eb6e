"""The wording of log lines and of the progress bar."""

import datetime
from collections.abc import Iterable

from neutral_train.engine.metric_storage import MetricStorage
from neutral_train.engine.objective import TOTAL_LOSS
from neutral_train.engine.progress import Progress
from neutral_train.loggers.points import Points
from neutral_train.utils import process_memory
from neutral_train.utils.text import printable

_TIMES = ("iter_time", "data_time")


def progress_line(
    progress: Progress,
    storage: MetricStorage,
    points: Points,
    fresh: Iterable[str],
    eta: float | None,
    peak_memory: int | None,
) -> str:
    """Losses, times and the first rate always appear; other metrics when they are `fresh`."""
    values = {name: value for name, (_, value) in points.items()}
    losses = [TOTAL_LOSS] * (TOTAL_LOSS in values)
    losses += [name for name in values if name in storage.loss_names and name != TOTAL_LOSS]
    others = [name for name in fresh if name not in (*losses, *_TIMES, "lr")]
    others = [name for name in others if not name.startswith("lr/")]  # There may be hundreds.
    parts = [_position(progress), f"ETA: {_duration(eta)}"]
    parts += [f"{name}: {values[name]:.4g}" for name in losses]
    parts += [f"{name}: {values[name]:.4f}" for name in _TIMES if name in values]
    parts += [f"lr: {values['lr']:.5g}"] if "lr" in values else []
    if peak := peak_memory if peak_memory is not None else process_memory.peak():
        parts.append(f"max_mem: {peak / 2**20:.0f}M")
    return "  ".join(parts + [f"{name}: {values[name]:.4g}" for name in others])


def evaluation_line(progress: Progress, storage: MetricStorage, names: Iterable[str]) -> str:
    results = "  ".join(f"{name}: {storage.histories[name].latest:.4g}" for name in names)
    return f"Evaluation at iteration {progress.cur_iter}  {results}"


def summary_line(num_iters: int, seconds: float) -> str:
    return f"Trained {num_iters} iterations in {_duration(seconds)} ({num_iters / seconds:.4g}/s)."


def bar_title(progress: Progress) -> str:
    if progress.by_epoch:
        return f"epoch {progress.cur_epoch + 1} of {progress.max_epochs}"
    return "training"


def bar_status(storage: MetricStorage, eta: float | None) -> str:
    known = storage.latest_iter
    names = [TOTAL_LOSS] if TOTAL_LOSS in known else [name for name in known if "loss" in name]
    losses = [f"{n.removeprefix('total_')} {storage.histories[n].avg:.4g}" for n in names[:2]]
    return printable("  ".join([*losses, f"ETA {_duration(eta)}"]))


def _position(progress: Progress) -> str:
    if not progress.by_epoch:
        return f"Iter: [{progress.cur_iter}/{progress.max_iters - 1}]"
    last = "?" if progress.epoch_len is None else progress.epoch_len - 1
    return f"Epoch: [{progress.cur_epoch}][{progress.inner_iter}/{last}]"


def _duration(seconds: float | None) -> str:
    return "?" if seconds is None else str(datetime.timedelta(seconds=round(seconds)))
