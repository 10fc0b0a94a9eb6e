"""Shards a loader that every rank holds whole, as `nt.data.Loader` shards itself."""

import zlib
from collections.abc import Iterator
from typing import Any

from neutral_train.backend.contracts import Communicator, LoaderParts
from neutral_train.backend.registry import backend_of, backend_of_array
from neutral_train.backend.values import to_numpy
from neutral_train.data.description import describe_data, loader_parts
from neutral_train.data.loader import BatchPicker, Loader, explicit_seed
from neutral_train.data.loader_state import (
    LoaderGenerators,
    nested_objects,
    preserving_state,
    seed_all,
)
from neutral_train.data.sampling import Sampling, holds_an_iterator, names_its_rank
from neutral_train.errors import DataError
from neutral_train.utils.differences import differences
from neutral_train.utils.nested import leaves


class ShardedLoader:
    """One rank's batches of a list or a native loader. A Loader of indices picks them."""

    def __init__(self, whole: Any, parts: LoaderParts) -> None:
        if parts.shuffle is None:
            self.indices = _IndexLoader(range(len(parts.dataset)), batch_sampler=parts.sampler)
            self.indices._is_sampler_checked = True
        else:
            indices = range(len(parts.dataset)) if parts.indices is None else list(parts.indices)
            size = parts.batch_size or 1
            self.indices = _IndexLoader(indices, size, parts.shuffle, drop_last=parts.drop_last)
        backend = backend_of(whole)
        self._whole, self._epoch = whole, 0
        self.native: Any = backend and backend.with_batch_sampler(whole, self.indices)

    def __len__(self) -> int:
        return len(self.indices)

    def set_epoch(self, epoch: int) -> None:
        self._epoch = epoch

    def __iter__(self) -> Iterator[Any]:
        self.indices.set_epoch(self._epoch)
        if self.native is None:
            return (self._whole[index] for (index,) in self.indices)
        batches: Iterator[Any] = iter(self.native)
        return batches


class _IndexLoader(Loader):
    def __iter__(self) -> Iterator[Any]:
        # PyTorch asks twice for each pass. Only the pass that it runs may count.
        for batch in super().__iter__():
            yield batch.tolist() if self.batch_sampler is None else batch

    def _checked(self, items: list[Any]) -> list[Any]:
        return items  # What they may be is for the framework's loader to say.

    def _batch_loader(self, *pass_and_place: Any) -> BatchPicker:
        if self.batch_sampler is None:
            return super()._batch_loader(*pass_and_place)
        return BatchPicker(self, *pass_and_place)


def shard_loader(loader: Any, ranks: Communicator, must_split: bool = False) -> Any:
    """Return this rank's shard if all ranks would take the same samples, else `loader`.

    Without `must_split` it is for an evaluation, where no sample may count twice.
    """
    if ranks.world_size == 1:
        return loader
    own = None if isinstance(loader, Loader) else loader_parts(loader)
    is_wrapper = own is None and must_split and not isinstance(loader, Loader)
    parts = _whole_on_every_rank(_wrapped_parts(loader) if is_wrapper else own, ranks)
    if parts is None:
        if isinstance(loader, Loader) and not (must_split or loader.split):
            loader._unpads_next_pass = True
        return loader
    if not is_wrapper:
        shard = ShardedLoader(loader, parts)
        if shard.native is not None or backend_of(loader) is None:
            return shard
    # Its own `__iter__` may yet choose by rank.
    is_known = own is not None and own.shuffle is not None
    if must_split and (is_known or is_same_on_all_ranks(_first_batch(loader), ranks, "the loader")):
        raise cannot_shard_error("Every rank holds the same data")
    return loader


def _wrapped_parts(loader: Any) -> LoaderParts | None:
    """Those of the framework's loader inside, if there is just one and a pass can be tried."""
    natives = (part for part in nested_objects(loader).values() if backend_of(part))
    found = list(filter(None, map(loader_parts, natives)))
    return found[0] if len(found) == 1 and not holds_an_iterator(loader) else None


def _whole_on_every_rank(parts: LoaderParts | None, ranks: Communicator) -> LoaderParts | None:
    """Return what to split the loader by. With `shuffle` None, that is its sampler's order."""
    own = order = None
    can_try = (
        parts is not None and parts.sampler is not None and not holds_an_iterator(parts.sampler)
    )
    if parts and (can_try or parts.shuffle is not None) and not names_its_rank(parts.sampler):
        own = describe_data(parts._replace(indices=None))
        if parts.shuffle is not None:
            order = fingerprint(to_numpy(() if parts.indices is None else parts.indices))
    found, orders, tries = zip(
        *ranks.exchange((own, order, can_try), "comparing the data"), strict=True
    )
    is_read = all(each and any(each["contents"].values()) for each in found)
    if parts is None or not is_read or any(differences(found[0], other) for other in found[1:]):
        return None
    if order is not None and len(set(orders)) == 1:
        return parts
    is_whole = all(tries) and Sampling(parts.sampler, len(parts.dataset)).is_whole_on_every_rank(
        ranks
    )
    return parts._replace(shuffle=None) if is_whole else None


def _first_batch(loader: Any) -> Any:
    """As it would be if the ranks had the same seeds."""
    parts = nested_objects(loader)
    with preserving_state(parts):
        seed_all(0, LoaderGenerators(parts))
        return next(iter(loader), None)


def common_seed(seed: int, loader: Any, ranks: Communicator) -> int:
    """Return rank 0's. Ranks that shuffled each in their own way would get overlapping shards."""
    is_sharded = isinstance(loader, Loader) and loader.shuffle and loader.split
    own_seed = explicit_seed(loader) if is_sharded else None
    seeds = ranks.exchange((seed, own_seed), "comparing the seeds")
    if len({own for _, own in seeds}) > 1:
        raise DataError(
            "The Loader's seed differs between the ranks, so their shares would overlap. Give all "
            "the same; or pass split=False, if each holds its own data."
        )
    return int(seeds[0][0])


def cannot_shard_error(finding: str) -> DataError:
    return DataError(
        f"{finding}, and this loader cannot be split for you. Give each rank its own share: use "
        "nt.data.Loader or a DistributedSampler, or choose by nt.get_rank()."
    )


def may_be_unsharded(loader: Any, unless_told: bool = False) -> bool:
    """With `unless_told`, a Loader's `split=False` is the user's word that it is split already."""
    if isinstance(loader, Loader):
        return not loader.split and not unless_told
    return not isinstance(loader, ShardedLoader)


def fingerprint(batch: Any) -> int | None:
    arrays = [to_numpy(leaf) for leaf in leaves(batch) if _is_array(leaf)]
    return zlib.crc32(b"".join(array.tobytes() for array in arrays)) if arrays else None


def _is_array(leaf: Any) -> bool:
    return backend_of_array(leaf) is not None or hasattr(leaf, "tobytes")


def is_same_on_all_ranks(batch: Any, ranks: Communicator, purpose: str) -> bool:
    if ranks.world_size == 1:
        return False
    checksums = ranks.exchange(fingerprint(batch), f"the first batch of {purpose}")
    return checksums[0] is not None and len(set(checksums)) == 1
