"""tensorboardX's writer, made to write at once.

Its own `flush` does not wait for its queue, so a checkpoint could not vouch for earlier points.
"""

import os
import time
from typing import Any

from neutral_train._sinks import protocol  # noqa: F401

# isort: split
from tensorboardX import SummaryWriter
from tensorboardX.event_file_writer import EventsWriter
from tensorboardX.summary import scalar
from tensorboardX.writer import FileWriter


def tag_of(name: str) -> str:
    """Return the tag that a metric gets, without the characters that TensorBoard forbids."""
    return str(scalar(name, 0).value[0].tag)


class DirectWriter(SummaryWriter):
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


class _EventFile(EventsWriter):
    def __init__(self, folder: str, suffix: str) -> None:
        os.makedirs(folder, exist_ok=True)
        self._folder = folder
        # tensorboardX names a file by the second, and would overwrite a quick earlier run's.
        super().__init__(os.path.join(folder, "events"), f".{time.time_ns()}{suffix}")

    def get_logdir(self) -> str:
        return self._folder

    def add_event(self, event: Any) -> None:
        self.write_event(event)
        self._py_recordio_writer._writer.flush()  # To the system, where TensorBoard can read it.
