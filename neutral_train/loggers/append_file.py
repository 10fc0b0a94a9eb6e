"""A file that a run appends to, and that outlasts being deleted or a full disk."""

import io
import logging
import os
from collections import deque
from contextlib import suppress
from pathlib import Path

ON_EVERY_RANK = "neutral_train_on_every_rank"  # Set on a record to show it off rank 0 too.

_log = logging.getLogger("neutral_train")
_MOST_BYTES_WAITING = 2**26


class AppendFile:
    """Writes each record whole, to whichever file is at `path`: a new one if there is none.

    Records that cannot be written wait in memory, and follow once there is room. It is for one
    thread at a time.
    """

    def __init__(self, path: Path) -> None:
        self.path = Path(os.path.abspath(path))
        self._file: io.FileIO | None = None
        self._waiting: deque[bytes] = deque()
        self._num_bytes_waiting = 0
        self._has_warned = False
        self._current()

    def is_gone(self) -> bool:
        """Tell whether the open file has been deleted or moved."""
        if self._file is None:
            return False
        try:
            return not os.path.samestat(os.stat(self.path), self._identity)
        except OSError:
            return True

    def append(self, record: bytes) -> None:
        if self._num_bytes_waiting < _MOST_BYTES_WAITING:
            self._waiting.append(record)
            self._num_bytes_waiting += len(record)
        self.flush()

    def flush(self, to_disk: bool = False) -> None:
        try:
            file = self._current()
            while self._waiting:
                _write_whole(file, self._waiting[0])
                self._num_bytes_waiting -= len(self._waiting.popleft())
            if to_disk:
                os.fsync(file.fileno())
        except OSError as error:
            if not self._has_warned:
                self._has_warned = True  # First, as the warning may be bound for this very file.
                _log.warning(
                    "Cannot write %s: %s. Its entries wait in memory, and are lost unless that "
                    "is mended before the run ends.",
                    *(self.path, error.strerror),
                    extra={ON_EVERY_RANK: True},
                )

    def close(self) -> None:
        if self._waiting:
            self.flush()
        self._let_go()

    def _current(self) -> io.FileIO:
        if self._file is None or self.is_gone():
            self._let_go()
            self.path.parent.mkdir(parents=True, exist_ok=True)
            self._file = io.FileIO(self.path, "a")
            self._identity = os.fstat(self._file.fileno())
        return self._file

    def _let_go(self) -> None:
        file, self._file = self._file, None
        if file is not None:
            with suppress(OSError):  # NFS reports a failed write again.
                file.close()


def _write_whole(file: io.FileIO, record: bytes) -> None:
    done = 0
    try:
        while done < len(record):
            done += file.write(record[done:])
    except OSError:
        if done:  # Half a record would spoil the one after it.
            file.truncate(file.tell() - done)
        raise
