"""Writes the metrics to the console, the log file, metrics.jsonl and TensorBoard."""

import logging
import os
import time
from contextlib import AbstractContextManager, ExitStack, closing, nullcontext
from pathlib import Path
from typing import Any

from neutral_train.checkpoint.lock import lock_again_if_gone
from neutral_train.hooks import log_lines
from neutral_train.hooks.base import HookBase
from neutral_train.loggers import console, jsonl
from neutral_train.loggers.append_file import AppendFile
from neutral_train.loggers.progress_bar import ProgressBar
from neutral_train.loggers.tags import Tags
from neutral_train.loggers.trimmer import LogTrimmer, Position
from neutral_train.utils.checks import check_int
from neutral_train.utils.files import StrPath, remove_partial_writes
from neutral_train.utils.seeds import derive_seed

__all__ = ["LoggerHook"]

_log = logging.getLogger("neutral_train")


class LoggerHook(HookBase):
    """Writes every `period` iterations, at each epoch's end, after each evaluation and at the end.

    A terminal shows a progress bar in place of the periodic log_lines.

    Args:
        period: In iterations. 0 writes only at those other times.
        tb_log_dir: The folder of TensorBoard's files. None is the Trainer's `tb_log_dir`.
        writer_kwargs: For tensorboardX's `SummaryWriter`.
    """

    priority = 10

    def __init__(
        self, period: int = 50, tb_log_dir: StrPath | None = "log_dir", **writer_kwargs: Any
    ) -> None:
        self._period = check_int("period", period)
        self._tb_log_dir = tb_log_dir
        self._writer_kwargs = writer_kwargs
        self._last_written: dict[str, int] = {}  # The iteration of each metric's last point.
        self._last_line: Position | None = None
        self._tags = Tags()
        self._knows_its_past = False
        self._own_mark = os.urandom(4).hex()
        self._resources = ExitStack()
        self._writer: Any = None
        self._metrics_file: AppendFile | None = None
        self._says_lines = False
        self._bar: ProgressBar | None = None

    def before_train(self) -> None:
        trainer, enter = self.trainer, self._resources.enter_context
        is_first = (
            trainer.run_state.hooks.first(LoggerHook) is self
        )  # Any other only adds a TensorBoard.
        self._reclaim_work_dir()
        self._trim_logs(is_first)
        self._says_lines, writes_points = is_first, trainer.run_state.strategy.rank == 0
        if writes_points:
            self._writer = enter(self.tensorboard())
        if is_first and writes_points:
            self._metrics_file = enter(closing(AppendFile(Path(trainer.work_dir, jsonl.FILE_NAME))))
            if console.wants_progress_bar():
                self._bar = enter(ProgressBar())
        self._started_at = time.perf_counter()

    def earlier_run_files(self) -> list[Path]:
        work_dir = Path(self.trainer.work_dir)
        events = self._folder.glob(f"events.out.tfevents.*{self._run_mark}*")
        own = (f for f in events if f.is_relative_to(work_dir) and self._own_mark not in f.name)
        return [*work_dir.glob(jsonl.FILE_NAME), *work_dir.glob("log_rank*.txt"), *own]

    def _trim_logs(self, is_first: bool) -> None:
        trainer = self.trainer
        past = trainer.start_iter, self._last_written, self._last_line, self._tags
        trimmer = LogTrimmer(Path(trainer.work_dir), *past, trainer.run_state.superseded_dir)
        if trainer.start_iter and not self._knows_its_past:  # It was not in the checkpoint.
            trimmer.last_written = None
            trimmer.last_line = trainer.run_state.progress.position
        elif not trainer.start_iter:
            self._last_written.clear()
            self._last_line = trimmer.last_line = None
        self._knows_its_past = True
        if is_first:
            trimmer.log_file(trainer.run_state.strategy.rank)
        if trainer.run_state.strategy.rank:
            return
        remove_partial_writes(self._folder)
        files = sorted(self._folder.glob(f"events.out.tfevents.*{self._run_mark}*"))
        # Images that were logged just before a fresh start belong to it.
        trimmer.event_files(f for f in files if trainer.start_iter or self._own_mark not in f.name)
        if is_first:
            trimmer.metrics_file()
        trimmer.report()

    def after_iter(self) -> None:
        progress, storage = self.trainer.run_state.progress, self.trainer.metric_storage
        if self._bar is not None and self._bar.is_due():
            self._draw(self._bar)
        if progress.by_epoch and progress.ends_epoch:
            return  # `after_epoch` writes.
        evaluated = [
            name
            for name in storage.evaluation_names
            if storage.latest_iter[name] == progress.cur_iter
        ]
        every_n = self.every_n_inner_iters if progress.by_epoch else self.every_n_iters
        if every_n(self._period) or progress.is_last_iter:
            self._write(routine=not evaluated and not progress.is_last_iter)
        elif evaluated:
            self._write_points(evaluated)
            self._say(log_lines.evaluation_line(progress, storage, evaluated))

    def after_epoch(self) -> None:
        self._write(routine=False)

    def on_finish(self) -> None:
        self._write_points()
        trainer = self.trainer
        if self._bar is not None:
            self._draw(self._bar)
        if count := trainer.run_state.progress.num_iters_completed - trainer.start_iter:
            self._say(log_lines.summary_line(count, time.perf_counter() - self._started_at))
        self._close()

    def on_exception(self, error: BaseException) -> None:
        if self._bar is not None:  # It stays on the screen, so it should show where the run ended.
            self._draw(self._bar)
        self._close()

    def before_checkpoint(self) -> None:
        self._reclaim_work_dir()
        # A resumed run does not write these points again, so they must reach the disk first.
        if self._writer is not None:
            self._writer.flush()
        if self._metrics_file is not None:
            self._metrics_file.flush(to_disk=True)

    def _reclaim_work_dir(self) -> None:
        """Call before writing: a folder that was deleted has no lock, and may be another run's."""
        work_dir, file = Path(self.trainer.work_dir), self._metrics_file
        if lock_again_if_gone(work_dir) or (file is not None and file.is_gone()):
            if file is not None:
                file.flush()  # This starts a new one.
            _log.warning(
                "work_dir %s, or files in it, were deleted or moved in mid-run. What follows is "
                "written there again.",
                work_dir,
            )

    @property
    def _folder(self) -> Path:
        return Path(self.trainer.tb_log_dir if self._tb_log_dir is None else self._tb_log_dir)

    def tensorboard(self) -> AbstractContextManager[Any]:
        """Lend tensorboardX's writer to a `with` block. Outside training, it opens one."""
        from neutral_train.loggers.tensorboard import DirectWriter

        if self._writer is not None:
            self._reclaim_work_dir()
            return nullcontext(self._writer)
        suffix = self._run_mark + self._own_mark + self._writer_kwargs.get("filename_suffix", "")
        options = self._writer_kwargs | {"filename_suffix": suffix}
        return DirectWriter(str(self._folder), self._tags, **options)

    def add_scalar(self, tag: str, value: float, step: int) -> None:
        """Write `value` for `tag` at `step` to TensorBoard alone. A resume keeps the point."""
        with self.tensorboard() as writer:
            writer.add_scalar(tag, value, step)
        self._last_written[tag] = step

    def add_image(self, tag: str, pixels: Any, step: int) -> None:
        """Write `pixels`, as height, width and channels, for `tag` at `step`."""
        if self.trainer.run_state.strategy.rank == 0:
            with self.tensorboard() as writer:
                writer.add_image(tag, pixels, step, dataformats="HWC")

    @property
    def _run_mark(self) -> str:
        """Tells this run's event files from others', which a resume must not touch."""
        work_dir = Path(self.trainer.work_dir).resolve()
        if self._folder.resolve().is_relative_to(work_dir):  # The mark survives moving the run.
            return ".nt-run."
        return f".nt-{derive_seed(str(work_dir)):08x}."

    def _close(self) -> None:
        self._writer = self._metrics_file = self._bar = None
        self._says_lines = False
        self._resources.close()

    def _write(self, routine: bool) -> None:
        trainer = self.trainer
        written = self._write_points()
        peak = trainer.run_state.backend.arrays.peak_memory(trainer.run_state.model.device)
        line = log_lines.progress_line(
            trainer.run_state.progress, self.metric_storage, written, self._eta(), peak
        )
        self._say(line, routine)

    def _write_points(self, names: list[str] | None = None) -> dict[str, float]:
        """Write what is new among `names`, or all, so that a metric has one point for each step."""
        self._reclaim_work_dir()
        latest = self.metric_storage.last_points()
        if self._writer is not None:
            self._tags.assign(latest)
        by_iter: dict[int, dict[str, float]] = {}
        for name in latest if names is None else names:
            at, value = latest[name]
            if name not in self._last_written or at > self._last_written[name]:
                self._last_written[name] = at
                by_iter.setdefault(at, {})[name] = value
                if self._writer is not None:
                    self._writer.add_scalar(name, value, at)
        if self._metrics_file is not None:
            for at, values in sorted(by_iter.items()):
                self._metrics_file.append(jsonl.line(at, self.trainer.cur_epoch, values))
        return {name: value for values in by_iter.values() for name, value in values.items()}

    def _say(self, line: str, routine: bool = False) -> None:
        if self._says_lines:
            self._last_line = self.trainer.run_state.progress.position
            _log.info(line, extra={console.FILE_ONLY: routine and self._bar is not None})

    def _eta(self) -> float | None:
        progress = self.trainer.run_state.progress
        done = progress.num_iters_completed - self.trainer.run_state.start_iter
        if progress.total_iters is None or not done:
            return None
        remaining = progress.total_iters - progress.num_iters_completed
        return (time.perf_counter() - self._started_at) / done * remaining

    def _draw(self, bar: ProgressBar) -> None:
        progress = self.trainer.run_state.progress
        status = log_lines.bar_status(self.metric_storage, self._eta())
        bar.draw(
            log_lines.bar_title(progress),
            progress.num_iters_completed,
            progress.total_iters,
            status,
        )

    def state_dict(self) -> dict[str, Any]:
        """Return how far the logs reach."""
        return {
            "last_written": dict(self._last_written),
            "last_line": self._last_line,
            "tags": dict(self._tags),
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Go on from a `state` that `state_dict` returned."""
        self._last_written = dict(state["last_written"])
        self._last_line, self._knows_its_past = state["last_line"], True
        self._tags.clear()  # In place, as an open writer shares it.
        self._tags.update(state.get("tags", {}))
