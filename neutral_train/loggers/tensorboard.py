"""tensorboardX's writer, made to write at once.

Its own `flush` does not wait for its queue, so a checkpoint could not vouch for earlier points.
"""

import socket
import threading
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from neutral_train.loggers.append_file import AppendFile
from neutral_train.loggers.protocol import Event
from neutral_train.loggers.records import framed
from neutral_train.loggers.tags import Tags

# isort: split
from tensorboardX import SummaryWriter
from tensorboardX.writer import FileWriter


class DirectWriter(SummaryWriter):
    def __init__(self, folder: str, tags: Tags, **options: Any) -> None:
        self._tags = tags
        super().__init__(folder, **options)

    def add_scalar(self, tag: str, *args: Any, **options: Any) -> None:
        super().add_scalar(self._tags[tag], *args, **options)

    def add_points(self, values: Mapping[str, float], step: int) -> None:
        """Like `add_scalar` for each, in one write."""
        if not self._write_to_disk or self._comet_config != {"disabled": True}:
            for name, value in values.items():
                self.add_scalar(name, value, step)
            return
        events = [Event(wall_time=time.time(), step=step) for _ in values]
        for event, (name, value) in zip(events, values.items(), strict=True):
            event.summary.value.add(tag=self._tags[name], simple_value=value)
        self._get_file_writer().event_writer.add_event(*events)

    def add_image(self, tag: str, *args: Any, **options: Any) -> None:
        super().add_image(self._tags[tag], *args, **options)

    def add_histogram(self, tag: str, *args: Any, **options: Any) -> None:
        super().add_histogram(self._tags[tag], *args, **options)

    def _get_file_writer(self) -> Any:
        if not self._write_to_disk:
            return super()._get_file_writer()
        if self.file_writer is None:  # type: ignore[has-type]
            self.file_writer = _DirectFileWriter(self.logdir, self._filename_suffix)
            self.all_writers = {self.logdir: self.file_writer}
        return self.file_writer


class _DirectFileWriter(FileWriter):
    def __init__(self, folder: str, suffix: str) -> None:
        self.event_writer = _EventFile(folder, suffix)
        self._default_metadata: dict[str, Any] = {}


class _EventFile:
    def __init__(self, folder: str, suffix: str) -> None:
        self._suffix = suffix
        self._lock = threading.Lock()  # Images may be logged from any thread.
        self._file = AppendFile(Path(folder, self._new_name()))
        self._write_version()

    def get_logdir(self) -> str:
        return str(self._file.path.parent)

    def add_event(self, *events: Any) -> None:
        with self._lock:
            self._replace_if_gone()
            self._file.append(b"".join(framed(each.SerializeToString()) for each in events))

    def flush(self) -> None:
        with self._lock:
            if not self._file.is_gone():
                self._file.flush(to_disk=True)

    def close(self) -> None:
        with self._lock:
            self._file.close()

    def _replace_if_gone(self) -> None:
        if self._file.is_gone():  # Under its old name, a running TensorBoard would not read it.
            self._file.path = self._file.path.with_name(self._new_name())
            self._write_version()

    def _new_name(self) -> str:
        now = time.time_ns()  # Seconds alone would not tell two quick runs apart.
        return f"events.out.tfevents.{now // 10**9}.{socket.gethostname()}.{now}{self._suffix}"

    def _write_version(self) -> None:
        event = Event(wall_time=time.time(), file_version="brain.Event:2")
        self._file.append(framed(event.SerializeToString()))
