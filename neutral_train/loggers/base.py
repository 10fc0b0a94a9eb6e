"""The base of all loggers."""

from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from neutral_train.errors import UsageError
from neutral_train.utils.checks import type_name

Status = Literal["finished", "stopped", "failed"]


class Logger:
    """Receives a run's settings, metrics and images, on rank 0. Override any of the methods.

    Each `train` calls `open`, `log_settings`, the others as values come, and `close`. An error in
    one of them is reported once, and training goes on. A logger with `state_dict` and
    `load_state_dict` is saved in checkpoints, and gets its state back before `open`.
    Subclasses need not call `super().__init__()`.

    Example:
        class Printer(nt.loggers.Logger):
            def log_metrics(self, metrics, step):
                print(step, metrics)
    """

    def open(self, work_dir: Path | None, resumes: bool) -> None:
        """Connect, or open files. A `UsageError` from here ends the run before its first step.

        Args:
            work_dir: The run's folder, if it has one.
            resumes: Whether to continue what this logger has recorded so far, or to start anew.
        """

    def log_settings(self, settings: Mapping[str, Any]) -> None:
        """Record `settings`: nested dicts and lists of plain values, with secrets masked."""

    def log_metrics(self, metrics: Mapping[str, float], step: int) -> None:
        """Record `metrics`, which may be NaN or infinite.

        Args:
            step: The zero-based iteration that they belong to. Other names may follow for the
                same step, or for an earlier one.
        """

    def log_image(self, tag: str, pixels: NDArray[np.uint8], step: int) -> None:
        """Record `pixels`, as height, width and 3 or 4 channels, for `tag` at `step`."""

    def flush(self) -> None:
        """Called before a checkpoint is written. A resume does not send earlier values again."""

    def close(self, status: Status) -> None:
        """Called when `train` ends. `status` is "finished", "stopped" or "failed"."""

    def earlier_run_files(self, work_dir: Path) -> list[Path]:
        """Return what such a logger has left in `work_dir`, to be set aside with an earlier run."""
        return []


def check_loggers(loggers: object) -> list[Logger]:
    """Return `loggers` as a list. A single one may stand alone."""
    if loggers is None:
        return []
    is_several = isinstance(loggers, Iterable) and not isinstance(loggers, str)
    checked: list[Logger] = []
    for logger in loggers if is_several else [loggers]:  # type: ignore[attr-defined]
        if not isinstance(logger, Logger):
            got = "a class" if isinstance(logger, type) else type_name(logger)
            raise UsageError(
                f"loggers takes instances of nt.loggers.Logger, such as CSVLogger(), not {got}."
            )
        if hasattr(logger, "state_dict") and not hasattr(logger, "load_state_dict"):
            raise UsageError(
                f"{type(logger).__name__} has state_dict but no load_state_dict, so it could not "
                "resume. Add load_state_dict(self, state)."
            )
        if any(logger is other for other in checked):
            raise UsageError(f"The same {type(logger).__name__} is in loggers twice.")
        checked.append(logger)
    return checked
