"""Keeps two live runs out of one folder."""

import errno
import logging
import os
import platform
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from neutral_train.errors import UsageError

_log = logging.getLogger("neutral_train")

# The system's lock belongs to a whole process, so runs within one are told apart here.
_held_here: set[tuple[int, Path]] = set()
_guard = threading.Lock()


@contextmanager
def exclusive(work_dir: Path) -> Iterator[None]:
    """The system drops the lock when the process dies, so there is never a stale one."""
    path = work_dir.resolve() / ".lock"
    key = (os.getpid(), path)
    with _guard:
        if key in _held_here:
            raise _in_use(work_dir, "another Trainer in this process")
        _held_here.add(key)
    try:
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            file = path.open("a+", encoding="utf-8")
        except OSError as error:
            message = f"Cannot write to work_dir {work_dir}: {error.strerror}. Choose another."
            raise UsageError(message) from None
        with file:
            file.seek(0)
            if not _try_to_lock(file.fileno(), work_dir):
                raise _in_use(work_dir, (sys.platform != "win32" and file.read()) or "another run")
            file.truncate()
            print(f"process {os.getpid()} on {platform.node()}", end="", file=file, flush=True)
            yield
    finally:
        _held_here.discard(key)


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
