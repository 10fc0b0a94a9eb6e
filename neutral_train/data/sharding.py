"""Shards a loader that every rank holds whole, as `nt.data.Loader` shards itself."""

import zlib
from collections.abc import Iterator
from typing import Any

from neutral_train.backend.contracts import Communicator, LoaderParts
from neutral_train.backend.registry import backend_of, backend_of_array
from neutral_train.backend.values import to_numpy
from neutral_train.data.description import describe_data, loader_parts
from neutral_train.data.loader import Loader, explicit_seed
from neutral_train.errors import DataError
from neutral_train.utils.differences import differences
from neutral_train.utils.nested import leaves


class ShardedLoader:
    """One rank's batches of a list or a native loader. A Loader of indices picks them."""

    def __init__(self, whole: Any, parts: LoaderParts) -> None:
        indices = range(len(parts.dataset)) if parts.indices is None else list(parts.indices)
        self.indices = _IndexLoader(
            indices, parts.batch_size or 1, bool(parts.shuffle), drop_last=parts.drop_last
        )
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
    def __iter__(self) -> Iterator[list[int]]:
        # PyTorch asks twice for each pass. Only the pass that it runs may count.
        for batch in super().__iter__():
            yield batch.tolist()


def shard_loader(loader: Any, ranks: Communicator, must_split: bool = False) -> Any:
    """Return this rank's shard if all ranks hold the same data in plain order, else `loader`."""
    if ranks.world_size == 1:
        return loader
    parts = None if isinstance(loader, Loader) else loader_parts(loader)
    own = describe_data(parts) if parts and parts.shuffle is not None else None
    first, *others = ranks.exchange(own, "comparing the data")
    is_read = all(each and any(each["contents"].values()) for each in (first, *others))
    if parts is None or not is_read or any(differences(first, other) for other in others):
        return loader
    shard = ShardedLoader(loader, parts)
    if shard.native is not None or backend_of(loader) is None:
        return shard
    if must_split:
        raise cannot_shard_error("Every rank holds the same data")
    return loader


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
