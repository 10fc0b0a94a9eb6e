"""The progress bar of a terminal."""

import time

_SECONDS_BETWEEN_DRAWS = 0.2


class ProgressBar:
    """Drawn from the training loop: a refresh thread could hold a lock while a worker forks."""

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
        self._next_draw = 0.0

    def __enter__(self) -> "ProgressBar":
        self._progress.start()
        # A process that is killed could not show the cursor again.
        self._progress.console.show_cursor(True)
        return self

    def __exit__(self, *exception: object) -> None:
        self._progress.stop()

    def is_due(self) -> bool:
        return time.monotonic() >= self._next_draw

    def draw(self, title: str, completed: int, total: int | None, status: str) -> None:
        self._next_draw = time.monotonic() + _SECONDS_BETWEEN_DRAWS
        self._progress.update(
            self._task,
            description=title,
            completed=completed,
            total=total,
            status=status,
            visible=True,
            refresh=True,
        )
