"""Draws an epoch's order from a sampler: under the Loader's seed, and the same on every rank."""

import itertools
import logging
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack
from types import SimpleNamespace
from typing import Any

from neutral_train.backend import random_state
from neutral_train.backend.contracts import Communicator
from neutral_train.backend.registry import backend_of, backend_of_array, imported_backends
from neutral_train.backend.values import to_numpy
from neutral_train.data.loader_state import (
    LoaderGenerators,
    SamplerCounters,
    find_samplers,
    nested_objects,
    preserving_state,
    seed_all,
    unpack,
)
from neutral_train.errors import DataError
from neutral_train.utils.checks import type_name
from neutral_train.utils.seeds import derive_seed

_log = logging.getLogger("neutral_train")

_SMALLEST_CHUNK = 2**16  # Indices.
# What PyTorch, detectron2, accelerate and GluonNLP call the number of shares, and one's own.
_NUM_SHARES = ("num_replicas", "world_size", "num_processes", "num_parts")
_OWN_SHARE = ("rank", "process_index", "part_index")


def parts_of(sampler: Any) -> dict[str, Any]:
    return nested_objects(SimpleNamespace(sampler=sampler))


def _attributes(sampler: Any) -> Iterator[dict[str, Any]]:
    for part in find_samplers(parts_of(sampler)).values():
        yield {name.lstrip("_"): value for name, value in getattr(part, "__dict__", {}).items()}


def names_its_rank(sampler: Any) -> bool:
    """Whether it says that it gives one rank's share, as a DistributedSampler does."""
    return any(
        any(type(own.get(name)) is int and own[name] > 1 for name in _NUM_SHARES)
        and any(name in own for name in _OWN_SHARE)
        for own in _attributes(sampler)
    )


def holds_an_iterator(sampler: Any) -> bool:
    """What is drawn from it then cannot be put back."""
    held = (value for own in _attributes(sampler) for value in own.values())
    return any(isinstance(value, Iterator) for value in (sampler, *held))


class Sampling:
    """A sampler's passes. An item is what it yields: an index, or the indices of a batch.

    A pass is drawn ahead, so that nothing else can come between its random numbers. It comes in
    chunks of more than twice the dataset's length, as a sampler may be endless.
    """

    def __init__(self, sampler: Iterable[Any], num_samples: int) -> None:
        self.sampler = sampler
        self._chunk_size = max(_SMALLEST_CHUNK, 2 * num_samples + 1)
        self._counters = SamplerCounters(parts_of(sampler))
        self._has_given_items = False

    def state_dict(self) -> dict[str, Any]:
        generators = LoaderGenerators(parts_of(self.sampler))
        return {"generators": generators.state_dict(), "samplers": self._counters.state_dict()}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        LoaderGenerators(parts_of(self.sampler)).load_state_dict(state["generators"])
        self._counters.load_state_dict(state["samplers"])

    def chunks(
        self, seed: int, epoch: int, multiple: int, ranks: Communicator, unpadded: bool = False
    ) -> Iterator[tuple[list[Any], bool]]:
        """Yield rank 0's items, and whether they are the last. Else they are a `multiple`."""
        items, samplers = self._items(epoch), find_samplers(parts_of(self.sampler)).values()
        for number in itertools.count():
            with random_state.preserved(imported_backends()), ExitStack() as scopes:
                seed_all(derive_seed(seed, "order", epoch, number))
                for sampler in samplers if unpadded else ():
                    if (backend := backend_of(sampler)) is not None:
                        scopes.enter_context(backend.without_padding(sampler))
                own = self._take(items, multiple)
            # Seeds alone would not do: a sampler may have a generator or an order of its own.
            chunk, is_last = of_rank_0(own, ranks, "an epoch's order")
            if not (chunk or number) and self._has_given_items:
                raise runs_once_error(self.sampler)
            self._has_given_items |= bool(chunk)
            yield chunk, is_last
            if is_last:
                return

    def _items(self, epoch: int) -> Iterator[Any]:
        for part in find_samplers(parts_of(self.sampler)).values():
            if callable(set_epoch := getattr(part, "set_epoch", None)):
                set_epoch(epoch)
        yield from self.sampler

    def _take(self, items: Iterator[Any], multiple: int) -> tuple[list[Any], bool]:
        chunk, num_indices = [], 0
        for item in items:
            chunk.append(item := item if type(item) is int else _plain(item))
            num_indices += max(1, len(item)) if type(item) is list else 1
            if num_indices >= self._chunk_size and not len(chunk) % multiple:
                return chunk, False
        return chunk, True

    def is_whole_on_every_rank(self, ranks: Communicator) -> bool:
        """Whether the ranks would take the same samples, in whatever order, and not shares."""
        parts = parts_of(self.sampler)
        with preserving_state(parts, self._counters):
            seed_all(0, LoaderGenerators(parts))
            own = _counts(self._take(self._items(0), 1)[0])
        self._has_given_items |= bool(own)
        first = of_rank_0(own, ranks, "comparing the samplers")
        # Orders that leave out a short last batch do not leave out the same samples.
        is_alike = own.total() == len(own) and 2 * len(own.keys() & first.keys()) > len(own)
        return all(ranks.exchange(own == first or is_alike, "comparing the samplers"))


def of_rank_0(value: Any, ranks: Communicator, purpose: str) -> Any:
    return ranks.exchange(None if ranks.rank else value, purpose)[0]


def _plain(item: Any) -> Any:
    """A copy in Python's types. A batch sampler may go on to fill the same list again."""
    item = to_numpy(item) if backend_of_array(item) else item
    if callable(getattr(item, "tolist", None)):
        return item.tolist()
    if isinstance(item, (list, range)):
        return [each if type(each) is int else _plain(each) for each in item]
    return item


def _counts(items: list[Any]) -> Counter[Any]:
    """A framework's sampler may yield any key that its dataset takes."""
    flat = (index for item in items for index in (item if type(item) is list else [item]))
    return Counter(index if type(index) is int else repr(index) for index in flat)


def in_saved_order(items: list[Any], saved: list[Any]) -> list[Any]:
    """A sampler with a state that cannot be saved must not repeat or lose samples on a resume."""
    before: list[Any] = unpack(*saved)
    if before == items:
        return items
    is_reordered = _counts(before) == _counts(items)
    _log.warning(
        "This resume may not be exact: the sampler gives another order than before the stop.%s "
        "Let it draw from the global generators, or from one in its attributes.",
        " This epoch is finished in the saved one." if is_reordered else "",
    )
    return before if is_reordered else items


def runs_once_error(sampler: Any) -> DataError:
    return DataError(
        f"The sampler ({type_name(sampler)}) cannot start again for the next epoch: a generator "
        "or an iterator runs only once. Pass a list, or an object whose __iter__ makes a new one."
    )
