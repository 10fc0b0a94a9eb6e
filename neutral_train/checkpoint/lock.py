"""Keeps two live runs out of one folder.

fasteners takes a POSIX record lock. The system drops that when the process dies, and forked data
workers do not inherit it, so there is never a stale one. But it belongs to the whole process:
closing any handle on the file drops it, and it does not keep this process's own runs apart.
"""

import logging
import os
import platform
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import IO, Any

from neutral_train.errors import UsageError

_log = logging.getLogger("neutral_train")
# By process, for a fork's sake, and by real path: the folder as it was named, and its locked file.
_held: dict[tuple[int, Path], tuple[Path, IO[Any]]] = {}
_guard = threading.Lock()


@contextmanager
def exclusive(work_dir: Path) -> Iterator[None]:
    """Hold the folder's lock, or raise UsageError if another live run has it."""
    key = os.getpid(), work_dir.resolve()
    with _guard:
        if key in _held:
            raise _in_use(work_dir, "another Trainer in this process")
        _held[key] = work_dir.absolute(), _lock(work_dir)
    try:
        yield
    finally:
        _held[key][1].close()  # Before another thread may take the folder.
        del _held[key]


def lock_again_if_gone(work_dir: Path) -> bool:
    """Tell whether a lock of this process has gone with its folder, and if so take a new one.

    Raises UsageError if another run has taken the folder since.
    """
    for key, (folder, file) in list(_held.items()):
        if key[0] == os.getpid() and folder == work_dir.absolute():
            with suppress(FileNotFoundError, NotADirectoryError):
                if os.path.samestat((folder / ".lock").stat(), os.fstat(file.fileno())):
                    return False
            _held[key] = folder, _lock(work_dir)
            file.close()
            return True
    return False


def _lock(work_dir: Path) -> IO[Any]:
    """Return the locked file. Closing it releases the lock."""
    import fasteners  # Slow to import.

    lock = fasteners.InterProcessLock(path := work_dir / ".lock")
    with ExitStack() as on_failure:
        on_failure.callback(lambda: lock.lockfile and lock.lockfile.close())
        try:
            try:
                if not lock.acquire(blocking=False):
                    holder = os.name == "posix" and path.read_text("utf-8", "replace")
                    raise _in_use(work_dir, holder or "another run")
            except threading.ThreadError as error:  # A file system without locks.
                cause = error.__context__
                _log.warning("%s cannot be locked (%s): keep other runs out.", work_dir, cause)
            file: IO[Any] = lock.lockfile
            if os.name == "posix":  # Windows locks the byte at the file's end, which must not move.
                file.truncate(0)
                os.write(file.fileno(), f"process {os.getpid()} on {platform.node()}".encode())
        except OSError as error:
            raise UsageError(
                f"Cannot write to work_dir {work_dir}: {error.strerror}. Choose another."
            ) from None
        on_failure.pop_all()
    return file


def _in_use(work_dir: Path, holder: str) -> UsageError:
    return UsageError(
        f"work_dir {work_dir} is in use by {holder}. Wait for that run, or choose another folder."
    )
