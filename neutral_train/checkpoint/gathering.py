"""Brings a sharded model's arrays to rank 0 one at a time, as it writes them.

So there is one file, as in any other run, and the hosts need no shared disk.
"""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import Any

import numpy as np
from numpy.typing import NDArray

from neutral_train.backend.contracts import Communicator, Shard
from neutral_train.errors import CheckpointError, DistributedError
from neutral_train.storage import nested_state
from neutral_train.storage.shards import Gather

_PURPOSE = "saving a sharded model"


class Gathering:
    """Every rank builds it from its own `tree`. Rank 0 then asks, and the others `answer`."""

    def __init__(self, tree: Mapping[str, Any], ranks: Communicator) -> None:
        arrays, self._ranks = nested_state.split(tree)[1], ranks
        self._shards = {key: each for key, each in arrays.items() if isinstance(each, Shard)}
        own = {key: shard.region for key, shard in self._shards.items()}
        self._regions = ranks.exchange(own, _PURPOSE)

    @contextmanager
    def asking(self) -> Iterator[Gather]:
        try:
            yield self._ask
        except Exception:
            with suppress(DistributedError):  # The first error says more.
                self._ranks.exchange_json(None, _PURPOSE)
            raise
        self._ranks.exchange_json(None, _PURPOSE)

    def _ask(self, key: str) -> NDArray[Any]:
        if not all(key in theirs for theirs in self._regions):
            raise CheckpointError(
                f"Cannot save {key}, which is sharded, but not on every rank. A hook that keeps "
                "such arrays must be registered on all, with the same state."
            )
        self._ranks.exchange_json(key, _PURPOSE)
        whole = np.empty(self._shards[key].shape, self._shards[key].dtype)
        for region, values in self._parts(key):
            whole[region] = values
        return whole

    def answer(self) -> None:
        while (key := self._ranks.exchange_json(None, _PURPOSE)[0]) is not None:
            for _ in self._parts(key):
                pass

    def _parts(self, key: str) -> Iterator[tuple[Any, NDArray[Any]]]:
        shard, regions = self._shards[key], [theirs[key] for theirs in self._regions]
        yield shard.region, shard.values
        for rank, region in enumerate(regions):
            if rank and regions.index(region) == rank:  # Replicas hold the same part.
                values = shard.values
                if rank != self._ranks.rank:
                    values = np.empty([each.stop - each.start for each in region], shard.dtype)
                self._ranks.broadcast(values, rank, _PURPOSE)
                yield region, values
