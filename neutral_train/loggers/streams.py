"""Standard streams whose reader may go away: a closed file or pipe, a terminal that hangs up."""

import errno
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

_PASSING = (errno.ENOSPC, errno.EDQUOT, errno.EAGAIN)


class TolerantStream:
    """A text stream that drops what nobody can read."""

    def __init__(self, stream: Any) -> None:
        self._stream = unwrapped(stream)

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "_stream"), name)

    def write(self, text: str) -> int:
        self._attempt("write", text)
        return len(text)

    def flush(self) -> None:
        self._attempt("flush")

    def isatty(self) -> bool:
        return bool(self._attempt("isatty"))

    def _attempt(self, method: str, *arguments: str) -> Any:
        if not hasattr(self._stream, method) or getattr(self._stream, "closed", False):
            return None
        try:
            return getattr(self._stream, method)(*arguments)
        except OSError as error:
            if error.errno not in _PASSING:
                _silence(self._stream)
            return None


def unwrapped(stream: Any) -> Any:
    return stream._stream if isinstance(stream, TolerantStream) else stream


@contextmanager
def forgiving(owner: object, name: str) -> Iterator[None]:
    """Inside, the stream that is `owner`'s attribute `name` does not fail."""
    stream = vars(owner).get(name)
    if stream is None or isinstance(stream, TolerantStream):
        yield
        return
    setattr(owner, name, wrapper := TolerantStream(stream))
    try:
        yield
    finally:
        if getattr(owner, name) is wrapper:
            setattr(owner, name, stream)
        try:
            stream.flush()
        except OSError:
            _silence(stream)
        except (ValueError, AttributeError):  # It is closed, or has nothing to flush.
            pass


def _silence(stream: Any) -> None:
    """Python flushes once more as it exits, and would make the exit status 120 if that failed."""
    with suppress(OSError, AttributeError):  # It has no descriptor.
        descriptor = stream.fileno()
        if (null := os.open(os.devnull, os.O_WRONLY)) != descriptor:
            os.dup2(null, descriptor)
            os.close(null)
