"""Decides when the metrics go to the console, the run's files and the loggers."""

import logging
import time
from collections.abc import Iterable
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any

from neutral_train.engine.progress import Progress
from neutral_train.engine.run_settings import present_settings
from neutral_train.errors import TrainingInterrupted
from neutral_train.hooks import log_lines
from neutral_train.hooks.base import HookBase
from neutral_train.loggers import console, jsonl, settings_file
from neutral_train.loggers.base import Status
from neutral_train.loggers.logger_list import LoggerList
from neutral_train.loggers.points import Points
from neutral_train.loggers.progress_bar import ProgressBar, open_progress_bar
from neutral_train.loggers.run_files import Folders, RunFiles
from neutral_train.loggers.trimmer import LogTrimmer, Position
from neutral_train.utils.checks import check_int
from neutral_train.utils.files import StrPath

__all__ = ["LoggerHook"]

_log = logging.getLogger("neutral_train")

_DEFAULT_FOLDER = Path("log_dir")


def _as_path(folder: StrPath | None) -> Path | None:
    return None if folder is None else Path(folder)


class LoggerHook(HookBase):
    """Writes every `period` iterations, at each epoch's end, after each evaluation and at the end.

    A terminal or a notebook shows a progress bar in place of the periodic lines.

    Args:
        period: In iterations. 0 writes only at those other times, and 1 does not smooth.
        tb_log_dir: The folder of TensorBoard's files. None is the Trainer's `tb_log_dir`. A run
            with no `work_dir` writes them only to a folder that you name.
        writer_kwargs: For tensorboardX's `SummaryWriter`.
    """

    priority = 10

    def __init__(
        self, period: int = 50, tb_log_dir: StrPath | None = _DEFAULT_FOLDER, **writer_kwargs: Any
    ) -> None:
        self._period = check_int("period", period)
        self._tb_log_dir = tb_log_dir
        self._files, self._loggers = RunFiles(writer_kwargs), LoggerList()
        self._last_line: Position | None = None
        self._knows_its_past = self._has_trained = self._says_lines = False
        self._bar: ProgressBar | None = None

    def before_train(self) -> None:
        state, folders = self.trainer.run_state, self._folders
        is_first = state.hooks.first(LoggerHook) is self  # Any other only adds a TensorBoard.
        self._files.reclaim(folders.work_dir)
        resumes = self._continues_its_record()
        self._trim_logs(is_first)
        self._says_lines = is_first
        if state.strategy.rank == 0:
            self._files.open(folders, with_metrics_file=is_first)
            if is_first:
                self._loggers.start(state.loggers, folders.work_dir, state.start_iter, resumes)
                self._record_settings()
                self._bar = open_progress_bar()
        self._started_at, self._has_trained = time.perf_counter(), True

    def after_iter(self) -> None:
        state = self.trainer.run_state
        progress, storage = state.progress, state.metrics
        if self._bar is not None and self._bar.is_due():
            self._draw()
        if progress.by_epoch and progress.ends_epoch:
            return  # `after_epoch` writes.
        evaluated = [
            name
            for name in storage.evaluation_names
            if storage.latest_iter[name] == progress.cur_iter
        ]
        if LoggerHook.watches(self, progress) or progress.is_last_iter:
            self._write(routine=not evaluated and not progress.is_last_iter)
        elif evaluated:
            self._write_points(self._points(), evaluated)
            self._say(log_lines.evaluation_line(progress, storage, evaluated))

    def watches(self, progress: Progress) -> bool:
        count = (progress.inner_iter if progress.by_epoch else progress.cur_iter) + 1
        return self._period > 0 and count % self._period == 0

    def after_epoch(self) -> None:
        self._write(routine=False)

    def before_checkpoint(self) -> None:
        state = self.trainer.run_state
        self._files.reclaim(self._folders.work_dir)
        if self._says_lines:
            # What the end of `train` would send goes now, so that a resume knows of it. The run's
            # own files need no such care, as a resume cuts them back.
            points = self._points()
            names = points if state.stop_requested else state.metrics.evaluation_names
            self._loggers.log_points(points, names)
        # A resumed run does not write these points again, so they must reach the disk first.
        self._files.flush()
        self._loggers.flush()

    def on_finish(self) -> None:
        state, points = self.trainer.run_state, self._points()
        self._write_points(points, points)
        self._draw()
        if count := state.progress.num_iters_completed - state.start_iter:
            self._say(log_lines.summary_line(count, time.perf_counter() - self._started_at))
        self._close("finished" if self.trainer.run_state.has_ended else "stopped")

    def on_exception(self, error: BaseException) -> None:
        self._draw()  # The bar stays on the screen, so it should show where the run ended.
        if self._says_lines:  # A hook may have raised because of a score, as Optuna's pruning does.
            self._loggers.log_points(self._points(), self.metric_storage.evaluation_names)
        if isinstance(error, (TrainingInterrupted, KeyboardInterrupt)):
            self._close("finished" if self.trainer.run_state.has_ended else "stopped")
        else:
            self._close("failed")

    def earlier_run_files(self) -> list[Path]:
        state, folders = self.trainer.run_state, self._folders
        if (work_dir := folders.work_dir) is None:
            return []
        files = self._files.of_earlier_run(work_dir, folders)
        for name in {settings_file.FILE_NAME, state.settings_file}:
            files += settings_file.versions_of(work_dir / name)
        return files + [f for logger in state.loggers for f in logger.earlier_run_files(work_dir)]

    def tensorboard(self) -> AbstractContextManager[Any]:
        """Lend tensorboardX's writer to a `with` block. Outside training, it opens one."""
        return self._files.tensorboard(self._folders)

    def add_scalar(self, tag: str, value: float, step: int) -> None:
        """Write `value` for `tag` at `step` to TensorBoard alone. A resume keeps the point."""
        with self.tensorboard() as writer:
            writer.add_scalar(tag, value, step)
        self._files.last_written[tag] = step

    def add_image(self, tag: str, pixels: Any, step: int) -> None:
        """Write `pixels`, as height, width and channels, for `tag` at `step`."""
        state = self.trainer.run_state
        if state.strategy.rank:
            return
        if self._folders.tensorboard is not None:
            with self.tensorboard() as writer:
                writer.add_image(tag, pixels, step, dataformats="HWC")
        if state.loggers:
            self._loggers.log_image(tag, pixels, step)

    def state_dict(self) -> dict[str, Any]:
        """Return how far the logs reach, and the loggers' states."""
        return {
            "last_written": dict(self._files.last_written),
            "last_line": self._last_line,
            "tags": dict(self._files.tags),
            "loggers": self._loggers.state_dict(),
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Go on from a `state` that `state_dict` returned."""
        self._files.last_written = dict(state["last_written"])
        self._last_line, self._knows_its_past = state["last_line"], True
        self._files.tags.replace(state.get("tags", {}).items())
        if self._says_lines and self.trainer.run_state.progress.num_iters_in_window:
            return  # A failure undoes the window, but a tracker keeps what it has been sent.
        self._loggers.load_state_dict(state.get("loggers", {"states": {}, "last_sent": {}}))

    @property
    def _folders(self) -> Folders:
        work_dir, board = self.trainer.work_dir, self._tb_log_dir
        if board is None or (board is _DEFAULT_FOLDER and work_dir is None):
            board = self.trainer.tb_log_dir
        return Folders(_as_path(work_dir), _as_path(board))

    def _continues_its_record(self) -> bool:
        """A tracker cannot forget, so a branch from an older or foreign checkpoint is new."""
        state, work_dir = self.trainer.run_state, self._folders.work_dir
        if not state.start_iter or state.superseded_dir is not None:
            return False
        if work_dir is None:
            return self._has_trained
        checkpoints = Path(self.trainer.ckpt_dir).glob("*.safetensors")
        return (work_dir / jsonl.FILE_NAME).exists() or any(checkpoints)

    def _record_settings(self) -> None:
        state, work_dir = self.trainer.run_state, self._folders.work_dir
        # Settings that will train nothing must not pass for the run's.
        settings, will_train = (
            present_settings(state),
            not state.start_iter or not state.has_ended,
        )
        if work_dir is not None:
            settings_file.save(work_dir / state.settings_file, settings, replaces=will_train)
        if will_train:
            self._loggers.log_settings(settings)

    def _trim_logs(self, is_first: bool) -> None:
        state, files, folders = self.trainer.run_state, self._files, self._folders
        if not state.start_iter:
            files.last_written.clear()
            self._last_line = None
        is_known, self._knows_its_past = self._knows_its_past or not state.start_iter, True
        if folders.work_dir is None:
            return
        past = files.last_written, self._last_line, files.tags
        trimmer = LogTrimmer(folders.work_dir, state.start_iter, *past, state.superseded_dir)
        if not is_known:  # This hook was not in the checkpoint.
            trimmer.last_written, trimmer.last_line = None, state.progress.position
        if is_first:
            trimmer.log_file(state.strategy.rank)
        if state.strategy.rank == 0:
            files.trim_events(trimmer, folders)
            if is_first:
                trimmer.metrics_file()
            trimmer.report()

    def _close(self, status: Status) -> None:
        bar, self._bar = self._bar, None
        was_open, self._says_lines = self._says_lines, False
        if bar is not None:
            bar.close()
        self._files.close()
        if was_open:
            self._loggers.close(status)

    def _points(self) -> Points:
        return self.metric_storage.last_points(smooth=self._period != 1)

    def _write(self, routine: bool) -> None:
        state, points = self.trainer.run_state, self._points()
        fresh = self._write_points(points, points)
        peak = state.backend.arrays.peak_memory(state.model.device)
        eta = self._eta()
        self._say(
            log_lines.progress_line(state.progress, state.metrics, points, fresh, eta, peak),
            routine,
        )

    def _write_points(self, points: Points, names: Iterable[str]) -> list[str]:
        """Write what is new among `names`, and return those."""
        self._files.reclaim(_as_path(self.trainer.work_dir))
        written = self._files.write(points, names, self.trainer.cur_epoch)
        self._loggers.log_points(points, names)
        return list(written)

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

    def _draw(self) -> None:
        if self._bar is not None:
            progress = self.trainer.run_state.progress
            title, done = log_lines.bar_title(progress), progress.num_iters_completed
            status = log_lines.bar_status(self.metric_storage, self._eta())
            self._bar.draw(title, done, progress.total_iters, status)
