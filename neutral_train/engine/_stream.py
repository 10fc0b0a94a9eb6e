"""The batches of a run: pass after pass over the loader, from a position that can be saved."""

import logging
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

from neutral_train import _random_state
from neutral_train._checks import type_name
from neutral_train.backend.registry import imported_backends
from neutral_train.data import Loader
from neutral_train.errors import DataError

_log = logging.getLogger("neutral_train")

_END = object()
_SECONDS_BETWEEN_REPORTS = 2.0


def length_of(loader: Any) -> int | None:
    """Return the number of batches in a pass, or None for a stream. Refuse what is neither."""
    iterable = hasattr(loader, "__iter__") or hasattr(loader, "__getitem__")
    if not iterable or isinstance(loader, (str, bytes, Mapping)):
        raise DataError(f"data_loader must be an iterable of batches, not {type_name(loader)}.")
    try:
        length = len(loader)
    except (TypeError, NotImplementedError):
        return None
    if length == 0:
        raise DataError(
            "data_loader is empty. Check the dataset, and that dropping the last batch does not "
            "drop the only one."
        )
    return length


def start_pass(loader: Any) -> Iterator[Any]:
    if isinstance(loader, Iterator) and callable(reset := getattr(loader, "reset", None)):
        reset()  # An iterator of MXNet's older kind starts again only when told to.
    iterator: Iterator[Any] = iter(loader)
    return iterator


class BatchStream:
    """A pass is opened by the first request for one of its batches, as in a plain loop."""

    def __init__(self, loader: Any, on_unexpected_end: Callable[[], None]) -> None:
        self.loader: Iterable[Any] = loader
        self.length = length_of(loader)
        self._on_unexpected_end = on_unexpected_end
        self._iterator: Iterator[Any] | None = None
        self._num_taken = 0  # Of the open pass. With no iterator, it is still to be skipped.
        self._at_open: dict[str, Any] | None = None  # What replaying the open pass needs.
        self._ahead: list[Any] = []  # A batch fetched only to see whether there is one.
        self._ever_gave_a_batch = False
        self._warned_of_length = False

    def next_batch(self) -> Any:
        batch = self._fetch()
        if batch is _END and self._num_taken:
            if self._num_taken != self.length:
                self._warn_of_length(f"ended after {self._num_taken}")
            self._end_pass()
            self._on_unexpected_end()
            batch = self._fetch()
        if batch is _END:
            raise self._no_batches_error()
        self._num_taken += 1
        self._ever_gave_a_batch = True
        return batch

    def end_pass_if_exhausted(self) -> bool:
        """Look one batch ahead. That also lets a finished iterator run its clean-up."""
        if self._ahead:
            raise DataError(
                "train_one_iter took no batch, so an epoch of a stream with no length would never "
                "end. Call self.next_batch() in it, or use max_iters."
            )
        batch = self._fetch()
        if batch is _END:
            self._end_pass()
            return True
        self._warn_of_length("has more")
        self._ahead.append(batch)
        return False

    def finish_epoch(self) -> None:
        if self._num_taken == self.length and not self._ahead:
            self.end_pass_if_exhausted()

    def _fetch(self) -> Any:
        if self._ahead:
            return self._ahead.pop()
        if self._iterator is None:
            self._iterator = self._reopen() if self._num_taken else self._open()
        return next(self._iterator, _END)

    def _open(self) -> Iterator[Any]:
        if isinstance(self.loader, Loader):
            self._at_open = {"epoch": self.loader._epoch}
        else:
            self._at_open = {"random": _random_state.capture(imported_backends())}
        return start_pass(self.loader)

    def _reopen(self) -> Iterator[Any]:
        at_open = self._at_open or {}
        if isinstance(self.loader, Loader):
            self.loader.set_epoch(at_open.get("epoch", self.loader._epoch))
            self.loader.seek(self._num_taken)
            return iter(self.loader)
        # Other loaders shuffle with the global generators, so replay from their state back then.
        backends = imported_backends()
        with _random_state.preserved(backends):
            if "random" in at_open:
                _random_state.restore(at_open["random"], backends)
            iterator = start_pass(self.loader)
            _skip(iterator, self._num_taken)
        return iterator

    def _end_pass(self) -> None:
        self._iterator, self._num_taken, self._at_open = None, 0, None

    def _warn_of_length(self, finding: str) -> None:
        if self.length is not None and not self._warned_of_length:
            self._warned_of_length = True
            _log.warning(
                "len(data_loader) is %d, but a pass %s. An epoch stays %d batches long, so "
                "epochs and passes will drift apart.",
                *(self.length, finding, self.length),
            )

    def _no_batches_error(self) -> DataError:
        self._end_pass()
        if self._ever_gave_a_batch or isinstance(self.loader, Iterator):
            return DataError(
                "data_loader has no more batches and cannot start again: a generator or an "
                "iterator runs only once. Pass a list, a loader, or an object whose __iter__ "
                "makes a new generator."
            )
        return DataError("data_loader is empty: it gave no batch.")

    @property
    def position(self) -> int:
        return self._num_taken

    def go_back_to(self, position: int) -> None:
        """Offer the batches of a failed iteration again."""
        self.release()
        self._num_taken = position if position <= self._num_taken else 0

    def release(self) -> None:
        """Let go of the open pass and its workers. The position is kept."""
        if self._iterator is not self.loader:
            self._iterator, self._ahead = None, []

    def state_dict(self) -> dict[str, Any]:
        return {"length": self.length, "num_taken": self._num_taken, "at_open": self._at_open}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._iterator, self._ahead = None, []
        self._num_taken, self._at_open = state["num_taken"], state["at_open"]


def _skip(iterator: Iterator[Any], count: int) -> None:
    _log.info("Skipping the %d batches of this pass that are already trained on.", count)
    last_report = time.monotonic()
    for done in range(count):
        if next(iterator, _END) is _END:
            return
        if time.monotonic() - last_report > _SECONDS_BETWEEN_REPORTS:
            _log.info("Skipped %d of %d batches.", done + 1, count)
            last_report = time.monotonic()
