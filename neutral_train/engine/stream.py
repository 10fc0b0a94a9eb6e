"""The batches of a run: pass after pass over the loader, from a position that can be saved."""

import itertools
import logging
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import cached_property
from typing import Any

from neutral_train.backend import random_state
from neutral_train.backend.registry import backend_of, imported_backends
from neutral_train.data import Loader
from neutral_train.data.description import loader_parts
from neutral_train.data.loader_state import nested_objects, preserving_state
from neutral_train.engine.passes import END, passes_of, start_pass
from neutral_train.engine.signals import StopTimeout
from neutral_train.errors import DataError
from neutral_train.utils.checks import type_name

_log = logging.getLogger("neutral_train")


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


class BatchStream:
    """A pass is opened by the first request for one of its batches, as in a plain loop."""

    def __init__(self, loader: Any, source: Any) -> None:
        self.loader = loader  # As the user gave it.
        self.source = source  # The same, or this rank's share of it.
        self.length = self._own_length = length_of(source)
        self.is_fetching = False  # Still true after the loader has raised.
        self._passes = passes_of(source)
        can_restart = hasattr(loader, "reset") or hasattr(loader, "state_dict")
        self._runs_once = isinstance(loader, Iterator) and not can_restart
        self.on_restart: Callable[[], None] = lambda: None  # A pass has ended without notice.
        self._iterator: Iterator[Any] | None = None
        self.position = 0  # Batches taken from the open pass. With no iterator, it is to reopen.
        # The place after the last batch taken, while the iterator is gone or has run ahead.
        self._mark: dict[str, Any] = {}
        self._ahead: list[Any] = []  # A batch fetched only to see whether there is one.
        self._failure_ahead: BaseException | None = None
        self._ever_gave_a_batch = False
        self._warned_of_length = False
        self._seed = 0
        self.is_waiting = False  # This rank's pass is over, and another's is not.
        self._may_wait = False
        self._padding: list[Any] = []

    def set_seed(self, seed: int) -> None:
        """For each `nt.data.Loader` that has none of its own."""
        self._seed = seed
        for part in nested_objects(self.source).values():
            if isinstance(part, Loader):
                part._run_seed = seed

    def last_as_long_as(self, lengths: list[int | None]) -> None:
        """An epoch of several ranks lasts until the longest of their passes ends."""
        self.length = None if None in lengths else max(filter(None, lengths))
        self._may_wait = len(lengths) > 1 and (not self.length or self.length != self._own_length)

    def wait_if_pass_is_over(self) -> None:
        if self._may_wait and self.position == self._own_length and not self._ahead:
            self.is_waiting = self.end_pass_if_exhausted()

    @property
    def gave_padding(self) -> bool:
        """The last batch only fills this rank's place, and must count for nothing."""
        return self.is_waiting or self._passes.is_padding(self.position - 1)

    def next_batch(self) -> Any:
        if self.is_waiting:
            if not self._padding:  # The run has been resumed since.
                with random_state.preserved(imported_backends()):
                    self._padding = self.peek(1)
            return self._padding[0]
        batch = self._fetch()
        if batch is END and self.position:
            if self.position != self._own_length:
                self._warn_of_length(f"ended after {self.position}")
            self._iterator, self.position = None, 0
            self.on_restart()
            batch = self._fetch()
        if batch is END:
            self._iterator = None
            raise self._no_batches_error()
        if self._may_wait and not self.position:
            self._padding = [batch]
        self.position += 1
        self._ever_gave_a_batch = True
        return batch

    def peek(self, count: int) -> list[Any]:
        """Return a pass's first batches, leaving the run's own as they would have been."""
        if self._runs_once:  # Its batches are borrowed, and put back in front.
            source = self._passes.open() if self._iterator is None else self._iterator
            batches = list(itertools.islice(source, count))
            self._iterator = itertools.chain(batches, source)
        else:
            with self._passes.unchanged() as loader:
                batches = list(itertools.islice(start_pass(loader), count))
        if not batches:
            raise self._no_batches_error()
        return batches

    @contextmanager
    def borrowed(self) -> Iterator["BatchStream"]:
        """Lend a stream of as many passes as are wanted, leaving this one as it would have been."""
        if self._runs_once:
            raise DataError(
                "data_loader runs only once, so training would miss the batches that this takes. "
                "Pass a list, a loader, or an object whose __iter__ makes a new generator."
            )
        with preserving_state(nested_objects(self.source)), self._passes.unchanged() as loader:
            backend, parts = backend_of(loader), loader_parts(loader)
            if backend and parts and parts.sampler is not None:  # It must not use lasting workers.
                fresh = backend.with_batch_sampler(loader, parts.sampler)
                loader = loader if fresh is None else fresh
            stream = BatchStream(loader, loader)
            try:
                yield stream
            finally:
                stream._iterator = None  # Its workers end.

    def end_pass_if_exhausted(self) -> bool:
        """Look one batch ahead. That also lets a finished iterator run its clean-up."""
        if self._ahead or self._iterator is None:
            raise DataError(
                "train_one_iter took no batch, so an epoch of a stream with no length would never "
                "end. Call self.next_batch() in it, or use max_iters."
            )
        batch = self._fetch_ahead(self._iterator)
        if self._failure_ahead is not None and self.position != self._own_length:
            return False
        if batch is END:
            self._iterator, self.position = None, 0
            self._mark.pop("random_before_next", None)
            return True
        self._warn_of_length("has more")
        self._ahead.append(batch)
        return False

    def look_ahead(self) -> Any:
        """Return the pass's next batch, or END. It stays untaken, also for a checkpoint."""
        is_last = self._own_length is not None and self.position >= self._own_length
        if self._iterator is None or self._ahead or self._may_wait or is_last:
            return END
        batch = self._fetch_ahead(self._iterator)
        self._ahead = [batch] if self._failure_ahead is None else []
        return batch

    @cached_property
    def has_workers(self) -> bool:
        """Then it reads ahead in any case."""
        return any(getattr(self.loader, n, 0) for n in ("workers", "num_workers", "_num_workers"))

    def _fetch_ahead(self, iterator: Iterator[Any]) -> Any:
        before = random_state.capture(imported_backends())
        self._mark = {**self._passes.mark(), "random_before_next": before}
        try:
            self.is_fetching = True
            return next(iterator, END)
        except (Exception, StopTimeout) as error:
            # The update before this is made and counted first. The next fetch raises.
            self._failure_ahead, self._iterator = error, None
            random_state.restore(self._mark.pop("random_before_next"), imported_backends())
            return END
        finally:
            self.is_fetching = False

    def finish_epoch(self) -> None:
        self.is_waiting = False
        if self.position == self._own_length and self._iterator is not None and not self._ahead:
            self.end_pass_if_exhausted()

    def raise_failure_ahead(self) -> None:
        failure, self._failure_ahead = self._failure_ahead, None
        if failure is not None:
            raise failure

    def _fetch(self) -> Any:
        self.is_fetching = True
        if self._failure_ahead is not None:
            self.raise_failure_ahead()
        if self._iterator is None:
            self._iterator = self._reopen() if self.position else self._passes.open()
        batch = self._ahead.pop() if self._ahead else next(self._iterator, END)
        self.is_fetching = False
        return batch

    def _reopen(self) -> Iterator[Any]:
        mark, backends = dict(self._mark), imported_backends()
        before_next = mark.pop("random_before_next", None)
        with random_state.preserved(backends):
            iterator = self._passes.reopen(mark, self.position)
            if before_next is not None:  # The next batch has had its random numbers already.
                random_state.restore(before_next, backends)
                self._ahead = [next(iterator, END)]
        return iterator

    def _warn_of_length(self, finding: str) -> None:
        if self._own_length is not None and not self._warned_of_length:
            self._warned_of_length = True
            _log.warning(
                "len(data_loader) is %d, but a pass %s. An epoch stays %d batches long, so "
                "epochs and passes will drift apart.",
                *(self._own_length, finding, self.length or self._own_length),
            )

    def _no_batches_error(self) -> DataError:
        if self._ever_gave_a_batch or isinstance(self.loader, Iterator):
            return DataError(
                "data_loader has no more batches and cannot start again: a generator or an "
                "iterator runs only once. Pass a list, a loader, or an object whose __iter__ "
                "makes a new generator."
            )
        return DataError("data_loader is empty: it gave no batch.")

    def _present_mark(self, cheaply: bool = False) -> dict[str, Any]:
        if not self.position:
            return self._passes.mark_between_passes(self._mark)
        if self._iterator is None or self._ahead:
            return self._mark
        return self._passes.cheap_mark(self.position) if cheaply else self._passes.mark()

    def release(self) -> None:
        """Let go of the open pass and its workers. The place is kept."""
        self._failure_ahead = None
        if self._iterator is not None and not self._runs_once:
            self._mark = self._present_mark()
            self._iterator, self._ahead = None, []

    def caveat(self) -> str | None:
        if self._runs_once:
            return "a generator cannot go back, or say where it stands."
        return self._passes.caveat()

    def state_dict(self, cheaply: bool = False) -> dict[str, Any]:
        mark = self._present_mark(cheaply)
        return {
            "length": self.length,
            "position": self.position,
            "mark": mark,
            "loader": self._kind,
            "seed": self._seed,
            "waiting": self.is_waiting,
        }

    @cached_property
    def _kind(self) -> str:
        backend = backend_of(self.loader)
        return backend.name if backend else self._passes.kind

    def can_continue(self, state: dict[str, Any], saved_by: str) -> bool:
        """Whether a run on another backend read its data in the same way."""
        usual = saved_by if "own" in state["mark"] or backend_of(self.loader) else self._kind
        return bool(state.get("loader", usual) == self._kind)

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.set_seed(state.get("seed", 0))  # Where a file has none, its Loader had 0.
        self.is_waiting = self._may_wait and state.get("waiting", False)
        if not state["position"]:
            with random_state.preserved(imported_backends()):
                self._passes.load_between_passes(state["mark"])
        if not (self._runs_once and self.position >= state["position"]):  # Else it is past there.
            self._iterator, self._ahead = None, []
        self.position, self._mark = state["position"], state["mark"]
