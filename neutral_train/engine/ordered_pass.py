"""A pass over a loader that takes each sample once, and says which samples each batch holds."""

import itertools
from collections.abc import Iterable, Sequence, Sized
from dataclasses import dataclass
from operator import itemgetter
from typing import Any

import numpy as np

from neutral_train.backend.contracts import Communicator, LoaderParts
from neutral_train.backend.registry import backend_of
from neutral_train.data import Loader
from neutral_train.data.collate import stack_samples
from neutral_train.data.description import describe_data, loader_parts, wrapped_loaders
from neutral_train.data.loader_state import nested_objects, preserving_state
from neutral_train.engine.passes import start_pass
from neutral_train.errors import DataError
from neutral_train.utils.checks import type_name
from neutral_train.utils.differences import differences
from neutral_train.utils.seeds import derive_seed

Batches = list[list[int]]  # The indices of each batch's samples.
Pass = Iterable[tuple[Sequence[int] | None, Any]]  # No indices: the next samples of a stream.

_FIX = "Give predict a plain loader with no shuffling, over the samples that you want."


def ordered_pass(loader: Any, ranks: Communicator, purpose: str) -> tuple[Pass, bool]:
    """Return this rank's batches, and whether the other ranks have the rest."""
    parts = loader_parts(loader)
    if parts is None or isinstance(loader, list):
        inner = wrapped_loaders(loader).values()
        if getattr(loader, "shuffle", None) is True or any(each.shuffle for each in inner):
            raise _unknown_order(loader)
        return zip(itertools.repeat(None), start_pass(loader)), False
    if parts.shuffle is None:
        with preserving_state(nested_objects(loader)):  # It may be in the middle of training.
            batches = _sampled(loader, parts)
    else:
        batches = _in_order(parts)
    is_shared = ranks.world_size > 1 and _is_shared(loader, parts, batches, ranks, purpose)
    if is_shared:
        everyone = ranks.exchange(batches, f"the batches of {purpose}")
        batches = list(itertools.chain(*everyone))
    batches = _without_repeats(batches)
    is_drawn = parts.shuffle is None and parts.indices is None  # No fixed subset.
    # A subset's sampler, perhaps inside one that makes the batches.
    subset = getattr(getattr(parts.sampler, "sampler", parts.sampler), "indices", None)
    wanted = len(subset if isinstance(subset, Sized) else parts.dataset)
    if is_drawn and (count := sum(map(len, batches))) != wanted:
        raise DataError(
            f"This loader's sampler gives {count} of the {wanted} samples, so the "
            f"outputs could not be matched with them. {_FIX}"
        )
    own = batches[ranks.rank :: ranks.world_size] if is_shared else batches
    if (copied := _with_batches(loader, parts, own)) is not None:
        return zip(own, start_pass(copied), strict=True), is_shared
    if parts.shuffle or not _is_sequential(batches):
        raise _unknown_order(loader)
    if is_shared and parts.shuffle is None and any(each != batches for each in everyone):
        raise _unknown_order(loader)
    return zip(itertools.repeat(None), start_pass(loader)), False


def _unknown_order(loader: Any) -> DataError:
    return DataError(f"This {type_name(loader)} cannot be put in the data set's order. {_FIX}")


def _is_sequential(batches: Batches) -> bool:
    return all(n == index for n, index in enumerate(itertools.chain(*batches)))


def _in_order(parts: LoaderParts) -> Batches:
    indices = range(len(parts.dataset)) if parts.indices is None else np.unique(parts.indices)
    return _in_batches(indices, parts.batch_size or 1)


def _in_batches(indices: Any, size: int) -> Batches:
    return [list(map(int, indices[n : n + size])) for n in range(0, len(indices), size)]


def _sampled(loader: Any, parts: LoaderParts) -> Batches:
    """A sampler's own batches are kept: it may have grouped the samples by their size."""
    backend = backend_of(loader)
    own = (getattr(loader, name, None) for name in ("batch_sampler", "sampler"))
    drawn = [
        list(itertools.islice(sampler, len(sampler)))  # One may go on for ever.
        if isinstance(sampler, Sized)
        else list(itertools.islice(sampler, len(parts.dataset)))
        for sampler in (backend.samplers(loader)[:2] if backend else own)
        if isinstance(sampler, Iterable)
    ]
    if nested := next((each for each in drawn if each and np.ndim(each[0])), None):
        return [list(map(int, batch)) for batch in nested]
    return _in_batches(next(iter(drawn), []), parts.batch_size or 1)


def _is_shared(
    loader: Any, parts: LoaderParts, batches: Batches, ranks: Communicator, purpose: str
) -> bool:
    """Whether all ranks hold the same data set. Else each predicts its own."""
    if isinstance(loader, Loader) and loader.split:
        return True
    own = describe_data(parts._replace(indices=None))
    is_part = len(set(itertools.chain(*batches))) < len(parts.dataset)
    is_sure = any(own["contents"].values()) or (parts.shuffle is None and is_part)
    everyone = ranks.exchange((own, is_sure), f"the data of {purpose}")
    return all(sure and not differences(everyone[0][0], theirs) for theirs, sure in everyone)


def _without_repeats(batches: Batches) -> Batches:
    seen: set[int] = set()
    kept = []
    for batch in batches:
        if new := [index for index in dict.fromkeys(batch) if index not in seen]:
            seen.update(new)
            kept.append(new)
    return kept


def _with_batches(loader: Any, parts: LoaderParts, batches: Batches) -> Any:
    """Return a loader like this one that gives those batches, or None."""
    if isinstance(loader, Loader):
        seed = derive_seed(loader.seed, loader._epoch)  # Each pass has its own augmentation.
        loader.set_epoch(loader._epoch + 1)
        options: Any = {"workers": loader.workers, "collate": itemgetter(0), "split": False}
        return Loader(_Collated(parts, batches), 1, seed=seed, **options)
    backend = backend_of(loader)
    # A subclass's own `__iter__` may never ask the sampler, and without batching none is asked.
    is_stock = backend and type(loader).__iter__.__module__.partition(".")[0] == backend.name
    is_batched = getattr(loader, "batch_sampler", True) is not None
    return (
        backend.with_batch_sampler(loader, batches) if backend and is_stock and is_batched else None
    )


@dataclass
class _Collated:
    """A data set of whole batches."""

    parts: LoaderParts
    batches: Batches

    def __len__(self) -> int:
        return len(self.batches)

    def __getitem__(self, number: int) -> Any:
        samples = [self.parts.dataset[index] for index in self.batches[number]]
        return (self.parts.collate or stack_samples)(samples)
