"""Log handlers: for the console, for a file, and for the duration of one run."""

import logging
import os
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from pathlib import Path
from typing import Any

from neutral_train.loggers.append_file import ON_EVERY_RANK, AppendFile
from neutral_train.loggers.streams import TolerantStream, forgiving, unwrapped
from neutral_train.utils.text import printable

FILE_ONLY = "neutral_train_file_only"  # Set on a record to keep it off the console.

_log = logging.getLogger("neutral_train")
_current_run: ContextVar[object] = ContextVar("current_run", default=None)

_LIBRARY = os.path.dirname(os.path.dirname(__file__))
_COLORS = {logging.WARNING: "33", logging.ERROR: "31", logging.CRITICAL: "31"}


def is_terminal() -> bool:
    return TolerantStream(sys.stdout).isatty() and os.environ.get("TERM") != "dumb"


class _Formatter(logging.Formatter):
    def __init__(self, date_format: str, color: bool = False) -> None:
        super().__init__(datefmt=date_format)
        self._color = color

    def formatMessage(self, record: logging.LogRecord) -> str:
        stamp = f"[{self.formatTime(record, self.datefmt)}]"
        level = "" if record.levelno == logging.INFO else f"{record.levelname}: "
        if self._color and is_terminal() and not os.environ.get("NO_COLOR"):
            stamp = f"\x1b[2m{stamp}\x1b[0m"
            level = level and f"\x1b[{_COLORS.get(record.levelno, '2')}m{level}\x1b[0m"
        return f"{stamp} {level}{record.message}"

    def formatException(self, ei: Any) -> str:
        return "\n".join(map(printable, super().formatException(ei).split("\n")))


class ConsoleHandler(logging.StreamHandler):  # type: ignore[type-arg]
    """Looks `sys.stdout` up at each write, because a progress bar swaps it."""

    def __init__(self, color: bool = True) -> None:
        logging.Handler.__init__(self)
        self.setFormatter(_Formatter("%H:%M:%S", color))
        self.addFilter(lambda record: not getattr(record, FILE_ONLY, False))

    @property
    def stream(self) -> Any:
        return TolerantStream(sys.stdout)


class LogFileHandler(logging.FileHandler):
    def __init__(self, path: Path) -> None:
        self._file = AppendFile(path)
        super().__init__(path, delay=True)  # Its own stream is never opened.
        self.setFormatter(_Formatter("%Y-%m-%d %H:%M:%S"))

    def emit(self, record: logging.LogRecord) -> None:
        try:
            self._file.append(f"{self.format(record)}\n".encode(errors="backslashreplace"))
        except Exception:  # Such as arguments that do not fit their message.
            self.handleError(record)

    def close(self) -> None:
        self._file.close()
        super().close()


def log_file_path(folder: Path, rank: int) -> Path:
    return folder / f"log_rank{rank}.txt"


def _users_handlers() -> Iterator[tuple[logging.Logger, logging.Handler]]:
    logger: logging.Logger | None = _log
    while logger is not None:
        yield from ((logger, h) for h in logger.handlers if not hasattr(h, "serves_one_run"))
        logger = logger.parent if logger.propagate else None


def _is_console(handler: logging.Handler) -> bool:
    stream = unwrapped(getattr(handler, "stream", None))
    return stream is not None and stream in (unwrapped(sys.stdout), unwrapped(sys.stderr))


def _keep_as_text(record: logging.LogRecord) -> bool:
    """A run's messages hold users' names, which must not steer a terminal or forge a line."""
    if _current_run.get() is not None and record.pathname.startswith(_LIBRARY):
        message = record.getMessage()
        if not message.isprintable():
            record.msg, record.args = printable(message), ()
    return True


def _is_not_shown(record: logging.LogRecord) -> bool:
    return not hasattr(record, "neutral_train_shown")


def _claim_for_own_console(record: logging.LogRecord) -> bool:
    """MXNet logs to the root logger, which then gives itself a console, perhaps in mid-run."""
    record.neutral_train_shown = True
    for _, handler in _users_handlers():
        if _is_console(handler):
            handler.addFilter(_is_not_shown)
    return True


@contextmanager
def run_log(work_dir: Path | None, rank: int) -> Iterator[None]:
    """Send the library's messages to this rank's file, and rank 0's to the console, each once."""
    existing = list(_users_handlers())
    handlers: list[logging.Handler] = []
    if work_dir is not None:
        path = log_file_path(work_dir, rank)
        if not any(getattr(h, "baseFilename", None) == os.path.abspath(path) for _, h in existing):
            handlers.append(LogFileHandler(path))
    # A console that the user has set up for such messages is theirs to format.
    is_users = any(
        _is_console(h) and (at is _log or at.level <= logging.INFO) for at, h in existing
    )
    if rank or not is_users:
        handlers.append(console := ConsoleHandler())
        console.filters.insert(0, _claim_for_own_console)
        if rank:
            console.addFilter(lambda r: r.levelno >= logging.ERROR or hasattr(r, ON_EVERY_RANK))
    _log.addFilter(_keep_as_text)  # On the logger, so that it serves the user's handlers too.
    if _log.level == logging.NOTSET:
        _log.setLevel(logging.INFO)
    run = object()
    token = _current_run.set(run)
    for handler in handlers:
        vars(handler)["serves_one_run"] = True
        # Another Trainer may be running in a thread, or inside one of this run's hooks.
        handler.filters.insert(0, lambda record: _current_run.get() is run)
        _log.addHandler(handler)
    with ExitStack() as streams:
        # So that a hook's `print` cannot cost the save that follows a hang-up.
        consoles = [(handler, "stream") for _, handler in existing if _is_console(handler)]
        for owner, name in ((sys, "stdout"), (sys, "stderr"), *consoles):
            streams.enter_context(forgiving(owner, name))
        try:
            yield
        except Exception:
            _log.info("Training failed.", exc_info=True, extra={FILE_ONLY: True})
            raise
        finally:
            _current_run.reset(token)
            for handler in handlers:
                _log.removeHandler(handler)
                handler.close()
