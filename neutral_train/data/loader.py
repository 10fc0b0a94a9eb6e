"""The Loader."""

import math
from collections.abc import Callable, Iterator
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from neutral_train.backend import random_state
from neutral_train.backend.contracts import LoaderParts
from neutral_train.backend.registry import imported_backends
from neutral_train.data.array_dataset import ArrayDataset
from neutral_train.data.collate import stack_samples
from neutral_train.distributed.connection import place
from neutral_train.distributed.shares import note_share
from neutral_train.errors import DataError
from neutral_train.utils.checks import check_bool, check_int, type_name
from neutral_train.utils.launchers import Launch
from neutral_train.utils.seeds import derive_seed

__all__ = ["Loader"]


class MapStyleDataset(Protocol):
    def __len__(self) -> int: ...

    def __getitem__(self, index: Any, /) -> Any: ...


class Loader:
    """Makes reproducible NumPy batches from a dataset, like PyTorch's `DataLoader`.

    Each pass over it is a new epoch. A batch depends only on `seed`, the epoch and its position:
    the global random generators are seeded for each sample and restored afterwards. So random
    augmentation gives the same batches on every backend, with any number of `workers`, and after a
    resume. A generator that the dataset keeps for itself is not seeded.

    Args:
        dataset: Anything with `__len__` and `__getitem__`.
        batch_size: The number of samples in a batch, on each rank.
        shuffle: Take the samples in a new random order each epoch.
        seed: Seeds the order and the augmentation. None takes the seed of the Trainer that the
            loader is given to, or else 0.
        drop_last: Leave out a short last batch.
        workers: The number of processes that load batches. With 0, this process does.
        collate: Turns a list of samples into a batch. The default stacks arrays and numbers, keeps
            dicts, lists and tuples, and gathers anything else in a list.
        split: With several ranks, give each its own part of the data, as a `DistributedSampler`
            does. No sample is repeated, so a rank may get nothing of the last batch, though `len`
            is the same on all. Pass False if each rank already holds its own data.

    Attributes:
        dataset, batch_size, shuffle, drop_last, workers, split: As given.

    Example:
        >>> [batch.tolist() for batch in Loader(range(5), batch_size=2)]
        [[0, 1], [2, 3], [4]]
    """

    def __init__(
        self,
        dataset: MapStyleDataset,
        batch_size: int,
        shuffle: bool = False,
        *,
        seed: int | None = None,
        drop_last: bool = False,
        workers: int = 0,
        collate: Callable[[list[Any]], Any] | None = None,
        split: bool = True,
    ) -> None:
        if not (hasattr(dataset, "__len__") and hasattr(dataset, "__getitem__")):
            raise DataError(
                f"A Loader needs a dataset with __len__ and __getitem__, not {type_name(dataset)}. "
                "A stream of batches can go to the Trainer as it is."
            )
        self.dataset = dataset
        self.batch_size = check_int("batch_size", batch_size, 1)
        self.shuffle = check_bool("shuffle", shuffle)
        self._own_seed = None if seed is None else check_int("seed", seed)
        self._run_seed = 0
        self.drop_last = check_bool("drop_last", drop_last)
        self.workers = check_int("workers", workers)
        self.split = check_bool("split", split)
        self._collate = collate
        self._pads_next_pass = False
        self._epoch = 0
        self._first_batch = 0

    @property
    def seed(self) -> int:
        """The seed in use: the one that was given or assigned, else the Trainer's, else 0."""
        return self._run_seed if self._own_seed is None else self._own_seed

    @seed.setter
    def seed(self, seed: int) -> None:
        self._own_seed = check_int("seed", seed)

    def __len__(self) -> int:
        full, left_over = divmod(len(self.dataset), self.batch_size * self._ranks()[1])
        return full + (left_over > 0 and not self.drop_last)

    def _ranks(self) -> tuple[int, int]:
        launch = place() if self.split else Launch()
        return launch.rank, launch.world_size

    def _shard_at(self, position: int) -> range:
        return _shard(position, len(self.dataset), self.batch_size, *self._ranks())

    def set_epoch(self, epoch: int) -> None:
        """Choose the order and the augmentation of the next pass. Later passes count on from it.

        Args:
            epoch: The epoch's number, from 0.
        """
        self._epoch = check_int("epoch", epoch)

    def seek(self, batch: int) -> None:
        """Start the next pass part-way, without loading the batches before that point.

        Args:
            batch: The number of the first batch to give, from 0.
        """
        self._first_batch = check_int("batch", batch)

    def __iter__(self) -> Iterator[Any]:
        epoch, positions = self._epoch, range(self._first_batch, len(self))
        self._epoch, self._first_batch = epoch + 1, 0
        order = np.arange(len(self.dataset))
        if self.shuffle:
            # RandomState, because NumPy promises to keep its stream across versions.
            np.random.RandomState(derive_seed(self.seed, "order", epoch)).shuffle(order)
        pads, self._pads_next_pass = self._pads_next_pass, False
        if not pads and positions and not self._shard_at(positions[-1]):
            positions = positions[:-1]
        if self._ranks()[1] > 1:
            note_share(self)
        load = _BatchLoader(self, epoch, order)
        if not self.workers:
            return map(load, positions)
        from neutral_train.data.workers import map_in_workers

        return map_in_workers(load, positions, self.workers)


def settings_of(loader: Loader) -> LoaderParts:
    settings = loader.batch_size, loader.shuffle, loader.drop_last
    return LoaderParts(loader.dataset, *settings, collate=loader._collate)


def explicit_seed(loader: Loader) -> int | None:
    """Return None if the loader takes the Trainer's seed."""
    return loader._own_seed


def _shard(position: int, num_samples: int, batch_size: int, rank: int, num_ranks: int) -> range:
    """Return one rank's positions in the epoch's order.

    A short last batch goes to fewer ranks rather than a sample to each: BatchNorm needs two.
    """
    first = position * batch_size * num_ranks
    count = max(0, min(batch_size * num_ranks, num_samples - first))
    num_busy = max(1, math.ceil(count / batch_size), min(num_ranks, count // 2))
    each, extra = divmod(count, num_busy)
    start = first + rank * each + min(rank, extra)
    return range(start, start + each + (rank < extra)) if rank < num_busy else range(0)


class _BatchLoader:
    """Loads one epoch's batches by position. A class, so that it can be sent to a worker."""

    def __init__(self, loader: Loader, epoch: int, order: NDArray[Any]) -> None:
        self._loader = loader
        self._epoch = epoch
        self._order = order
        self._ranks = loader._ranks()
        self._is_deterministic = loader._collate is None and (
            type(loader.dataset) in (ArrayDataset, np.ndarray, list, tuple, range)
        )

    def __call__(self, position: int) -> Any:
        dataset, size = self._loader.dataset, self._loader.batch_size
        shard = _shard(position, len(self._order), size, *self._ranks)
        indices = self._order[shard.start : shard.stop] if shard else self._order[-min(size, 2) :]
        if self._is_deterministic:
            if isinstance(dataset, (ArrayDataset, np.ndarray)):
                return dataset[indices]
            return stack_samples([dataset[index] for index in indices.tolist()])
        backends = imported_backends()
        with random_state.preserved(backends):
            samples = []
            for index in indices.tolist():
                seed = derive_seed(self._loader.seed, self._epoch, index)
                random_state.seed_python_and_numpy(seed)
                for backend in backends:
                    backend.arrays.seed_host(seed)
                try:
                    samples.append(dataset[index])
                except StopIteration as error:  # It would pass for the end of the epoch.
                    raise DataError(f"dataset[{index}] raised StopIteration.") from error
            return (self._loader._collate or stack_samples)(samples)
