"""Keeps two live runs out of one folder."""

import errno
import io
import logging
import os
import platform
import sys
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from neutral_train.errors import UsageError

_log = logging.getLogger("neutral_train")


class _Lock:
    def __init__(self, work_dir: Path) -> None:
        self._work_dir = work_dir
        self.path = work_dir.absolute() / ".lock"
        self._file: io.FileIO | None = None

    def take(self) -> None:
        with ExitStack() as on_failure:
            try:
                self.path.parent.mkdir(parents=True, exist_ok=True)
                file = on_failure.enter_context(io.FileIO(self.path, "a+"))
                file.seek(0)
                if not _try_to_lock(file.fileno(), self._work_dir):
                    holder = sys.platform != "win32" and file.read().decode(errors="replace")
                    raise _in_use(self._work_dir, holder or "another run")
                file.truncate()
                file.write(f"process {os.getpid()} on {platform.node()}".encode())
            except OSError as error:
                raise UsageError(
                    f"Cannot write to work_dir {self._work_dir}: {error.strerror}. Choose another."
                ) from None
            on_failure.pop_all()
        self.release()
        self._file = file

    def is_gone(self) -> bool:
        try:
            return self._file is not None and not os.path.samestat(
                self.path.stat(), os.fstat(self._file.fileno())
            )
        except (FileNotFoundError, NotADirectoryError):
            return True

    def release(self) -> None:
        if self._file is not None:
            self._file.close()


# The system's lock belongs to a whole process, so runs within one are told apart here.
_held_here: dict[tuple[int, Path], _Lock] = {}
_guard = threading.Lock()


@contextmanager
def exclusive(work_dir: Path) -> Iterator[None]:
    """The system drops the lock when the process dies, so there is never a stale one."""
    key, lock = (os.getpid(), work_dir.resolve()), _Lock(work_dir)
    with _guard:
        if key in _held_here:
            raise _in_use(work_dir, "another Trainer in this process")
        _held_here[key] = lock
    try:
        lock.take()
        yield
    finally:
        lock.release()
        del _held_here[key]


def lock_again_if_gone(work_dir: Path) -> bool:
    """Tell whether a lock of this process has gone with its folder, and if so take a new one.

    Raises UsageError if another run has taken the folder since.
    """
    path = work_dir.absolute() / ".lock"
    for (pid, _), lock in list(_held_here.items()):
        if pid == os.getpid() and lock.path == path and lock.is_gone():
            lock.take()
            return True
    return False


def _try_to_lock(descriptor: int, work_dir: Path) -> bool:
    try:
        if sys.platform == "win32":
            import msvcrt

            msvcrt.locking(descriptor, msvcrt.LK_NBLCK, 1)
        else:
            import fcntl

            # Not flock: a data worker would inherit that, and could outlive a killed run.
            fcntl.lockf(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError as error:
        if error.errno in (errno.EACCES, errno.EAGAIN):
            return False
        _log.warning("%s cannot be locked (%s): keep other runs out.", work_dir, error.strerror)
    return True


def _in_use(work_dir: Path, holder: str) -> UsageError:
    return UsageError(
        f"work_dir {work_dir} is in use by {holder}. Wait for that run, or choose another folder."
    )
