"""The metrics in a run's own files: metrics.jsonl and TensorBoard's."""

import logging
import os
from collections.abc import Iterable, Mapping
from contextlib import AbstractContextManager, ExitStack, closing, nullcontext
from pathlib import Path
from typing import Any, NamedTuple

from neutral_train.checkpoint.lock import lock_again_if_gone
from neutral_train.loggers import jsonl
from neutral_train.loggers.append_file import AppendFile
from neutral_train.loggers.points import Points, take_new
from neutral_train.loggers.tags import Tags
from neutral_train.loggers.trimmer import LogTrimmer
from neutral_train.utils.files import remove_partial_writes
from neutral_train.utils.seeds import derive_seed

_log = logging.getLogger("neutral_train")


class Folders(NamedTuple):
    """Where a run writes. None is nowhere."""

    work_dir: Path | None
    tensorboard: Path | None

    @property
    def run_mark(self) -> str:
        """Tells this run's event files from others', which a resume must not touch."""
        if self.work_dir is None or self.tensorboard is None:
            return ".nt."
        work_dir = self.work_dir.resolve()
        if self.tensorboard.resolve().is_relative_to(work_dir):  # The mark survives moving the run.
            return ".nt-run."
        return f".nt-{derive_seed(str(work_dir)):08x}."

    def event_files(self) -> list[Path]:
        if self.work_dir is None or self.tensorboard is None:
            return []
        return sorted(self.tensorboard.glob(f"events.out.tfevents.*{self.run_mark}*"))


class RunFiles:
    """It counts what is written on every rank, and only rank 0 opens it."""

    def __init__(self, writer_options: Mapping[str, Any]) -> None:
        self.last_written: dict[str, int] = {}  # The iteration of each metric's last point.
        self.tags = Tags()
        self._writer_options = writer_options
        self._own_mark = os.urandom(4).hex()
        self._resources = ExitStack()
        self._writer: Any = None
        self._metrics_file: AppendFile | None = None

    def open(self, folders: Folders, with_metrics_file: bool) -> None:
        enter = self._resources.enter_context
        if folders.tensorboard is not None:
            self._writer = enter(self.tensorboard(folders))
        if with_metrics_file and folders.work_dir is not None:
            self._metrics_file = enter(closing(AppendFile(folders.work_dir / jsonl.FILE_NAME)))

    def close(self) -> None:
        self._writer = self._metrics_file = None
        self._resources.close()

    def flush(self) -> None:
        if self._writer is not None:
            self._writer.flush()
        if self._metrics_file is not None:
            self._metrics_file.flush(to_disk=True)

    def write(self, points: Points, names: Iterable[str], epoch: int) -> dict[str, float]:
        """Write what is new among `names`, so that a metric has one point for each step."""
        if self._writer is not None:
            self.tags.assign(points)
        written: dict[str, float] = {}
        for step, values in take_new(points, names, self.last_written):
            written |= values
            if self._writer is not None:
                self._writer.add_points(values, step)
            if self._metrics_file is not None:
                self._metrics_file.append(jsonl.line(step, epoch, values))
        return written

    def tensorboard(self, folders: Folders) -> AbstractContextManager[Any]:
        from neutral_train.loggers.tensorboard import DirectWriter

        if self._writer is not None:
            self.reclaim(folders.work_dir)
            return nullcontext(self._writer)
        suffix = folders.run_mark + self._own_mark + self._writer_options.get("filename_suffix", "")
        options = {**self._writer_options, "filename_suffix": suffix}
        if folders.tensorboard is None:
            options["write_to_disk"] = False
        return DirectWriter(str(folders.tensorboard), self.tags, **options)

    def reclaim(self, work_dir: Path | None) -> None:
        """Call before writing: a folder that was deleted has no lock, and may be another run's."""
        file = self._metrics_file
        if work_dir and (lock_again_if_gone(work_dir) or (file is not None and file.is_gone())):
            if file is not None:
                file.flush()  # This starts a new one.
            _log.warning(
                "work_dir %s, or files in it, were deleted or moved in mid-run. What follows is "
                "written there again.",
                work_dir,
            )

    def trim_events(self, trimmer: LogTrimmer, folders: Folders) -> None:
        if folders.tensorboard is not None:
            remove_partial_writes(folders.tensorboard)
        # Images that were logged just before a fresh start belong to it.
        files = folders.event_files()
        trimmer.event_files(f for f in files if trimmer.start_iter or self._own_mark not in f.name)

    def of_earlier_run(self, work_dir: Path, folders: Folders) -> list[Path]:
        events = (file for file in folders.event_files() if file.is_relative_to(work_dir))
        earlier = (file for file in events if self._own_mark not in file.name)
        return [*work_dir.glob(jsonl.FILE_NAME), *work_dir.glob("log_rank*.txt"), *earlier]
