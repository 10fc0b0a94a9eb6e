"""How each kind of loader starts a pass, and finds its place in one again."""

import copy
import logging
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

from neutral_train.backend import random_state
from neutral_train.backend.registry import backend_of, imported_backends
from neutral_train.data import Loader
from neutral_train.data.loader_state import LoaderGenerators, SamplerCounters, nested_objects
from neutral_train.data.sharding import ShardedLoader
from neutral_train.utils.checks import type_name

_log = logging.getLogger("neutral_train")

END = object()
_SECONDS_BETWEEN_REPORTS = 2.0
_SECONDS_FOR_A_MARK = 0.002


def start_pass(loader: Any) -> Iterator[Any]:
    if (backend := backend_of(loader)) is not None:
        return backend.start_pass(loader)
    if isinstance(loader, Iterator) and callable(reset := getattr(loader, "reset", None)):
        reset()  # An iterator in the manner of MXNet's starts again only when told to.
    iterator: Iterator[Any] = iter(loader)
    return iterator


def passes_of(loader: Any) -> "ReplayedPasses":
    if isinstance(loader, Loader):
        return SeekingPasses(loader)
    if isinstance(loader, ShardedLoader):
        return ShardedPasses(loader)
    if all(callable(getattr(loader, name, None)) for name in ("state_dict", "load_state_dict")):
        return StatefulPasses(loader)
    return ReplayedPasses(loader)


class ReplayedPasses:
    """Runs the pass again from the generators' state at its start, and drops what was used."""

    kind = "Replayed"  # As checkpoints name it.

    def __init__(self, loader: Any) -> None:
        self._loader = loader
        self._backend = backend_of(loader)
        self._at_start: dict[str, Any] = {}
        parts = nested_objects(loader)
        self._generators, self._counters = LoaderGenerators(parts), SamplerCounters(parts)

    def open(self) -> Iterator[Any]:
        self._at_start = {"random": random_state.capture(imported_backends()), **self._own_state()}
        return self._start()

    def _start(self) -> Iterator[Any]:
        return start_pass(self._loader)

    def mark(self) -> dict[str, Any]:
        """Return what `reopen` needs to get back to the present place in the open pass."""
        return self._at_start

    def cheap_mark(self, position: int) -> dict[str, Any]:
        """The same, for a caller who asks before every update."""
        return self.mark()

    def reopen(self, mark: dict[str, Any], num_taken: int) -> Iterator[Any]:
        self._at_start = mark
        if "random" in mark:
            random_state.restore(mark["random"], imported_backends())
        self._load_own_state(mark)
        iterator = self._start()
        _skip(iterator, num_taken)
        return iterator

    def mark_between_passes(self, last_mark: dict[str, Any]) -> dict[str, Any]:
        """`last_mark` was taken at the end of the pass that has just closed."""
        return self._own_state()

    def load_between_passes(self, mark: dict[str, Any]) -> None:
        self._load_own_state(mark)

    def is_padding(self, position: int) -> bool:
        return False

    @contextmanager
    def unchanged(self) -> Iterator[Any]:
        """Lend the loader for a pass that does not count."""
        before = self._own_state()
        try:
            # An iterator shuffles its order in place, and any other loader may count its passes.
            loader = self._loader
            with suppress(Exception):  # One that holds a file or a handle cannot be copied.
                if not hasattr(loader, "__del__"):  # The copy's end would be its workers' too.
                    loader = (copy.deepcopy if isinstance(loader, Iterator) else copy.copy)(loader)
            yield loader
        finally:
            self._load_own_state(before)

    def _own_state(self) -> dict[str, Any]:
        self._generators = LoaderGenerators(
            nested_objects(self._loader)
        )  # A pass may have made new ones.
        state = {
            "generators": self._generators.state_dict(),
            "samplers": self._counters.state_dict(),
        }
        return state | ({"own": self._backend.loader_state(self._loader)} if self._backend else {})

    def _load_own_state(self, mark: dict[str, Any]) -> None:
        self._generators = LoaderGenerators(nested_objects(self._loader))
        self._generators.load_state_dict(mark.get("generators", {}))
        if "samplers" in mark:
            self._counters.load_state_dict(mark["samplers"])
        if self._backend is not None and mark.get("own") is not None:
            self._backend.load_loader_state(self._loader, mark["own"])

    def caveat(self) -> str | None:
        """Say why the batches after a resume may differ from an uninterrupted run's."""
        if isinstance(self._loader, (list, tuple)):
            return None
        unknown = (
            f"{type_name(self._loader)} has no state_dict, so its pass is run again from the "
            "start. That gives the same batches only if they follow from the epoch, the global "
            "generators and those in its attributes."
        )
        return self._backend.loader_caveat(self._loader) if self._backend else unknown


class ShardedPasses(ReplayedPasses):
    """This rank's share of a loader that every rank holds whole."""

    def _start(self) -> Iterator[Any]:
        self._loader.indices._pads_next_pass = True  # Every rank must take every step.
        return start_pass(self._loader)

    def is_padding(self, position: int) -> bool:
        return bool(position == self._loader.indices._run_pass.padding_at)

    def caveat(self) -> str | None:
        backend = backend_of(native := self._loader.native)
        return backend.loader_caveat(native) if backend else None


class SeekingPasses(ReplayedPasses):
    """`nt.data.Loader` goes straight to any batch."""

    kind = "Seeking"

    def open(self) -> Iterator[Any]:
        self._at_start = {"epoch": self._loader._epoch}
        self._loader._pads_next_pass = True  # Every rank must take every step.
        return start_pass(self._loader)

    def is_padding(self, position: int) -> bool:
        return bool(position == self._loader._run_pass.padding_at)

    def mark(self) -> dict[str, Any]:
        order = self._loader._run_pass.order
        return {**self._at_start, "order": order, "generators": self._generators.state_dict()}

    def reopen(self, mark: dict[str, Any], num_taken: int) -> Iterator[Any]:
        self._load_own_state(mark)
        self._loader.set_epoch(mark.get("epoch", self._loader._epoch))
        self._loader.seek(num_taken)
        self._loader._order_to_repeat = mark.get("order")
        return self.open()

    def caveat(self) -> str | None:
        in_workers = (
            path.startswith((".dataset", "._collate")) for path in self._generators.by_path
        )
        if self._loader.workers and any(in_workers):
            return "each worker has a copy of the dataset's own generator, which cannot be saved."
        return None


class StatefulPasses(ReplayedPasses):
    """A loader with a `state_dict` of its own, such as torchdata's StatefulDataLoader."""

    _next_mark_at = 0.0

    kind = "Stateful"

    def open(self) -> Iterator[Any]:
        self._next_mark_at = 0.0
        return start_pass(self._loader)

    def mark(self) -> dict[str, Any]:
        return {"loader": copy.deepcopy(self._loader.state_dict())}

    def cheap_mark(self, position: int) -> dict[str, Any]:
        """A large state is copied only now and then. The batches since then are read again."""
        if (started := time.perf_counter()) >= self._next_mark_at:
            self._recent = self.mark(), position
            if (cost := time.perf_counter() - started) > _SECONDS_FOR_A_MARK:
                self._next_mark_at = started + 50 * cost
        mark, taken_at = self._recent
        return mark | {"batches since": position - taken_at}

    def reopen(self, mark: dict[str, Any], num_taken: int) -> Iterator[Any]:
        if "loader" not in mark:  # The run was saved with another kind of loader.
            return super().reopen(mark, num_taken)
        self._loader.load_state_dict(copy.deepcopy(mark["loader"]))
        self._next_mark_at = 0.0
        iterator: Iterator[Any] = iter(self._loader)
        for _ in range(mark.get("batches since", 0)):
            next(iterator, END)
        return iterator

    def mark_between_passes(self, last_mark: dict[str, Any]) -> dict[str, Any]:
        return last_mark

    def load_between_passes(self, mark: dict[str, Any]) -> None:
        # Loaders differ on what a finished pass's state means. All agree on one that is about to
        # finish, so that is what was saved, and it finishes here.
        if "loader" in mark:
            next(self.reopen(mark, 0), END)

    def caveat(self) -> str | None:
        has_workers = getattr(self._loader, "num_workers", 0)
        return "the loader's state may leave out its workers' generators." if has_workers else None


def _skip(iterator: Iterator[Any], count: int) -> None:
    _log.info("Skipping the %d batches of this pass that are already trained on.", count)
    last_report = time.monotonic()
    for done in range(count):
        if next(iterator, END) is END:
            return
        if time.monotonic() - last_report > _SECONDS_BETWEEN_REPORTS:
            _log.info("Skipped %d of %d batches.", done + 1, count)
            last_report = time.monotonic()
