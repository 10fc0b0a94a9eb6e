"""The progress bar of a terminal or a notebook."""

import html
import logging
import sys
import time
from abc import ABC, abstractmethod
from typing import Any

from neutral_train.loggers.console import is_terminal

_SECONDS_BETWEEN_DRAWS = 0.2


class ProgressBar(ABC):
    """Drawn from the training loop: a refresh thread could hold a lock while a worker forks."""

    _next_draw = 0.0

    def is_due(self) -> bool:
        return time.monotonic() >= self._next_draw

    def draw(self, title: str, completed: int, total: int | None, status: str) -> None:
        self._next_draw = time.monotonic() + _SECONDS_BETWEEN_DRAWS
        self._show(title, completed, total, status)

    def close(self) -> None:  # noqa: B027
        """The bar stays as it was last drawn."""

    @abstractmethod
    def _show(self, title: str, completed: int, total: int | None, status: str) -> None: ...


def open_progress_bar() -> ProgressBar | None:
    """Return None where the output is a file or a pipe, or the log is quiet."""
    if not logging.getLogger("neutral_train").isEnabledFor(logging.INFO):
        return None
    ipython = sys.modules.get("IPython")
    if ipython is not None and hasattr(ipython.get_ipython(), "kernel"):
        return _NotebookBar()
    return _TerminalBar() if is_terminal() else None


class _TerminalBar(ProgressBar):
    def __init__(self) -> None:
        from rich import progress
        from rich.console import Console

        self._progress = progress.Progress(
            progress.TextColumn("{task.description}", markup=False),
            progress.BarColumn(bar_width=24),
            progress.MofNCompleteColumn(),
            progress.TextColumn("{task.fields[status]}", markup=False),
            console=Console(soft_wrap=True),
            auto_refresh=False,
        )
        self._task = self._progress.add_task("", total=None, status="", visible=False)
        self._progress.start()
        # A process that is killed could not show the cursor again.
        self._progress.console.show_cursor(True)

    def close(self) -> None:
        self._progress.stop()

    def _show(self, title: str, completed: int, total: int | None, status: str) -> None:
        self._progress.update(
            self._task,
            description=title,
            completed=completed,
            total=total,
            status=status,
            visible=True,
            refresh=True,
        )


class _NotebookBar(ProgressBar):
    """One output of the cell, updated in place. rich's own would need ipywidgets."""

    _handle: Any = None

    def _show(self, title: str, completed: int, total: int | None, status: str) -> None:
        text = f"{completed}/{total or '?'} {status}"
        bar = f'<progress value="{completed}" max="{total}">' if total else "<progress>"
        content = {
            "text/plain": f"{title} {text}",
            "text/html": f"<code>{html.escape(title)} {bar}</progress> {html.escape(text)}</code>",
        }
        if self._handle is None:
            from IPython.display import display

            self._handle = display(content, raw=True, display_id=True)
        else:
            self._handle.update(content, raw=True)
