"""The Loader."""

import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sized
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np

from neutral_train.backend import random_state
from neutral_train.backend.contracts import Communicator, LoaderParts
from neutral_train.backend.patching import attribute
from neutral_train.backend.registry import backend_of_array, imported_backends
from neutral_train.backend.values import to_numpy
from neutral_train.data.array_dataset import ArrayDataset
from neutral_train.data.collate import stack_samples
from neutral_train.data.loader_state import pack, seed_all
from neutral_train.data.sampling import (
    Sampling,
    in_saved_order,
    names_its_rank,
    of_rank_0,
    runs_once_error,
)
from neutral_train.distributed.communicator import LocalCommunicator
from neutral_train.distributed.connection import place, world
from neutral_train.distributed.shares import note_share
from neutral_train.errors import DataError
from neutral_train.utils.checks import BadArgument, check_bool, check_int, type_name
from neutral_train.utils.launchers import Launch
from neutral_train.utils.seeds import derive_seed

__all__ = ["Loader"]


class MapStyleDataset(Protocol):
    def __len__(self) -> int: ...

    def __getitem__(self, index: Any, /) -> Any: ...


@dataclass
class Pass:
    """What a run must know of a pass that it has started."""

    padding_at: int | None = None  # The batch that only fills this rank's place.
    order: dict[str, Any] | None = None  # What it takes to draw it from the sampler again.
    is_open: bool = False


class Loader:
    """Makes reproducible NumPy batches from a dataset, like PyTorch's `DataLoader`.

    Each pass over it is a new epoch. A batch depends only on `seed`, the epoch and its position:
    the global random generators are seeded for each sample and restored afterwards. So random
    augmentation gives the same batches on every backend, with any number of `workers`, and after a
    resume. A generator that the dataset keeps for itself is not seeded.

    Args:
        dataset: Anything with `__len__` and `__getitem__`.
        batch_size: The number of samples in a batch, on each rank. Leave it out with
            `batch_sampler`.
        shuffle: Take the samples in a new random order each epoch.
        sampler: Any iterable of indices, such as a list or either framework's samplers. Each
            epoch's order is drawn from it ahead, after its `set_epoch` if it has one, with the
            global generators seeded. A checkpoint holds its own generators and counters.
        batch_sampler: The same, but it gives a list of indices for each batch.
        seed: Seeds the order and the augmentation. None takes the seed of the Trainer that the
            loader is given to, or else 0.
        drop_last: Leave out a short last batch.
        workers: The number of processes that load batches. With 0, this process does.
        collate: Turns a list of samples into a batch. The default stacks arrays and numbers, keeps
            dicts, lists and tuples, and gathers anything else in a list.
        split: With several ranks, give each its own part of the data, as a `DistributedSampler`
            does. No sample is repeated, so a rank may get nothing of the last batch, though `len`
            is the same on all. Pass False if each rank already holds its own data. A sampler's
            order is rank 0's. One that names its rank, as a `DistributedSampler` does, is not
            split again.

    Attributes:
        dataset, batch_size, shuffle, sampler, batch_sampler, drop_last, workers: As given.
        split: Whether it divides its batches among the ranks.

    Example:
        >>> [batch.tolist() for batch in Loader(range(5), batch_size=2)]
        [[0, 1], [2, 3], [4]]
        >>> [batch.tolist() for batch in Loader(range(5), batch_sampler=[[4, 0, 2], [1]])]
        [[4, 0, 2], [1]]
    """

    def __init__(
        self,
        dataset: MapStyleDataset,
        batch_size: int | None = None,
        shuffle: bool = False,
        *,
        sampler: Iterable[Any] | None = None,
        batch_sampler: Iterable[Any] | None = None,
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
        is_batched = batch_sampler is not None
        if is_batched:
            given = {"batch_size": batch_size is not None, "sampler": sampler is not None}
            _check_sampler(
                "batch_sampler", batch_sampler, **given, shuffle=shuffle, drop_last=drop_last
            )
        elif sampler is not None:
            _check_sampler("sampler", sampler, shuffle=shuffle)
        self.batch_size = None if is_batched else check_int("batch_size", batch_size, 1)
        self.sampler, self.batch_sampler = sampler, batch_sampler
        chooser = batch_sampler if is_batched else sampler
        self._sampling = None if chooser is None else Sampling(chooser, len(dataset))
        self.shuffle = check_bool("shuffle", shuffle)
        self._own_seed = None if seed is None else check_int("seed", seed)
        self._run_seed = 0
        self.drop_last = check_bool("drop_last", drop_last)
        self.workers = check_int("workers", workers)
        self.split = check_bool("split", split) and not names_its_rank(chooser)
        self._collate = collate
        self._pads_next_pass = self._unpads_next_pass = self._is_sampler_checked = False
        self._run_pass = Pass()
        self._order_to_repeat: Mapping[str, Any] | None = None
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
        items = self.dataset if self._sampling is None else self._sampling.sampler
        if not isinstance(items, Sized):
            raise TypeError(f"This Loader has no length, as {type_name(items)} has none.")
        return self._num_batches(len(items), self._ranks()[1])

    def _num_batches(self, num_items: int, num_ranks: int) -> int:
        full, left_over = divmod(num_items, (self.batch_size or 1) * num_ranks)
        return full + (left_over > 0 and not self.drop_last)

    def _ranks(self) -> tuple[int, int]:
        launch = place() if self.split else Launch()
        return launch.rank, launch.world_size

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
        epoch, first, pads = self._epoch, self._first_batch, self._pads_next_pass
        self._epoch, self._first_batch, self._pads_next_pass = epoch + 1, 0, False
        this = Pass()
        if pads:  # The run's own.
            self._run_pass = this
        if (ranks := self._ranks())[1] > 1:
            note_share(self)
        if self._sampling is not None:
            chunks = self._draw(self._sampling, epoch, this)
        else:
            order = np.arange(len(self.dataset))
            if self.shuffle:
                # RandomState, because NumPy promises to keep its stream across versions.
                np.random.RandomState(derive_seed(self.seed, "order", epoch)).shuffle(order)
            chunks = iter([order])

        def batches() -> Iterator[Any]:
            num_before = 0
            with attribute(this, "is_open", True):
                for chunk in chunks:
                    load = self._batch_loader(epoch, chunk, num_before, ranks)
                    count = self._num_batches(len(chunk), ranks[1])
                    positions = range(max(0, first - num_before), count)
                    if count and not load.shard_at(count - 1):
                        this.padding_at = num_before + count - 1
                        positions = positions if pads else positions[:-1]
                    yield from self._map(load, positions)
                    num_before += count

        return batches()

    def _draw(self, sampling: Sampling, epoch: int, this: Pass) -> Iterator[Any]:
        """Start the sampler's pass at once, and note in `this` what a resume needs."""
        saved, self._order_to_repeat = self._order_to_repeat, None
        unpads, self._unpads_next_pass = self._unpads_next_pass, False
        ranks, multiple = self._ranks_at_hand(sampling), (self.batch_size or 1) * self._ranks()[1]
        if saved is not None:
            sampling.load_state_dict(saved["sampler"])
        this.order = {"sampler": sampling.state_dict()}
        chunks = sampling.chunks(self.seed, epoch, multiple, ranks, unpads)
        items, is_last = next(chunks)
        items = self._checked(items)
        if saved is not None:
            if not ranks.rank and saved.get("items"):
                items = in_saved_order(items, saved["items"])
            items = of_rank_0(items, ranks, "the saved order")
        if is_last:
            this.order["items"] = None if ranks.rank else pack(items)
            if self._run_pass.is_open:  # Say, an evaluation in mid-epoch, which no resume repeats.
                sampling.load_state_dict(this.order["sampler"])
        return itertools.chain([items], (self._checked(chunk) for chunk, _ in chunks))

    def _ranks_at_hand(self, sampling: Sampling) -> Communicator:
        """Those that share this pass. One rank may well look at a batch by itself."""
        purpose = f"a pass over {len(self.dataset)} samples by {type(sampling.sampler).__name__}"
        if not (self.split and (ranks := world()).world_size > 1 and ranks.are_all_at(purpose)):
            return LocalCommunicator()
        if not all(ranks.exchange(self._is_sampler_checked, purpose)):
            if not sampling.is_whole_on_every_rank(ranks):
                raise DataError(
                    "The Loader's sampler takes other samples on each rank, so splitting its order "
                    "would lose some. Pass split=False if it chooses by rank; else give every "
                    "rank the same sampler."
                )
            self._is_sampler_checked = True
        return ranks

    def _checked(self, items: list[Any]) -> list[Any]:
        if self.batch_sampler is None:
            wrong = (item for item in items if type(item) is not int)
            rule = "sampler must give whole numbers. For lists of them, pass it as batch_sampler"
        else:
            items = [list(item) if type(item) is tuple else item for item in items]
            wrong = (b for b in items if type(b) is not list or set(map(type, b)) != {int})
            rule = "batch_sampler must give lists of whole numbers. For numbers, pass it as sampler"
        for item in wrong:
            raise DataError(f"The Loader has drawn {item!r:.60}, but its {rule}.")
        return items

    def _batch_loader(self, *pass_and_place: Any) -> "BatchPicker":
        return _BatchLoader(self, *pass_and_place)

    def _map(self, load: Callable[[int], Any], positions: range) -> Iterator[Any]:
        if not self.workers:
            return map(load, positions)
        from neutral_train.data.workers import map_in_workers

        return map_in_workers(load, positions, self.workers)


def _check_sampler(name: str, given: Any, /, **others: bool) -> None:
    if conflicts := [other for other, is_given in others.items() if is_given]:
        decides = "the batches" if name == "batch_sampler" else "the order"
        raise BadArgument(f"{name} decides {decides}: leave out {' and '.join(conflicts)}.", name)
    if isinstance(given, Iterator) and not hasattr(given, "__dict__"):  # A class may start anew.
        raise runs_once_error(given)
    is_iterable = isinstance(given, Iterable) or hasattr(given, "__getitem__")
    if not is_iterable or isinstance(given, (str, bytes, Mapping, type)):
        raise BadArgument(f"{name} must be an iterable of indices, not {given!r:.60}.", name)


def settings_of(loader: Loader) -> LoaderParts:
    if loader._sampling is None:
        settings = loader.batch_size, loader.shuffle, loader.drop_last
        return LoaderParts(loader.dataset, *settings, collate=loader._collate)
    sampler: Any = loader._sampling.sampler
    size = loader.batch_size or getattr(sampler, "batch_size", getattr(sampler, "_batch_size", 0))
    indices = None
    if isinstance(sampler, (list, tuple, range, np.ndarray)) or backend_of_array(sampler):
        indices = sampler if loader.batch_size else np.hstack([[], *map(to_numpy, sampler)])
    size = size if type(size) is int and size else None
    return LoaderParts(
        loader.dataset, size, None, loader.drop_last, indices, loader._collate, sampler
    )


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


class BatchPicker:
    """Gives one rank's indices by the batch's position in `order`, which `num_before` precede."""

    def __init__(
        self, loader: Loader, epoch: int, order: Any, num_before: int, ranks: tuple[int, int]
    ) -> None:
        self._epoch, self._order, self._ranks = epoch, order, ranks
        self._size = loader.batch_size  # Without one, each item of the order is a batch.
        self._offset = num_before * (self._size or 1) * ranks[1]

    def shard_at(self, position: int) -> range:
        return _shard(position, len(self._order), self._size or 1, *self._ranks)

    def __call__(self, position: int) -> Any:
        shard, size = self.shard_at(position), self._size or 1
        items = self._order[shard.start : shard.stop] if shard else self._order[-min(size, 2) :]
        return items if self._size else items[0]


class _BatchLoader(BatchPicker):
    """Loads those samples. A class, so that it can be sent to a worker."""

    def __init__(self, loader: Loader, *pass_and_place: Any) -> None:
        super().__init__(loader, *pass_and_place)
        self._dataset, self._collate, self._seed = loader.dataset, loader._collate, loader.seed
        self._may_repeat = loader._sampling is not None
        self._is_deterministic = loader._collate is None and (
            type(loader.dataset) in (ArrayDataset, np.ndarray, list, tuple, range)
        )

    def __call__(self, position: int) -> Any:
        dataset, indices = self._dataset, np.asarray(super().__call__(position))
        if self._is_deterministic:
            if isinstance(dataset, (ArrayDataset, np.ndarray)):
                return dataset[indices]
            return stack_samples([dataset[index] for index in indices.tolist()])
        start = self._offset + self.shard_at(position).start
        with random_state.preserved(imported_backends()):
            samples = []
            for n, index in enumerate(indices.tolist()):
                # A sample that is drawn twice is augmented in two ways.
                turn = (start + n,) if self._size else (start, n)
                seed_all(derive_seed(self._seed, self._epoch, index, *turn * self._may_repeat))
                try:
                    samples.append(dataset[index])
                except StopIteration as error:  # It would pass for the end of the epoch.
                    raise DataError(f"dataset[{index}] raised StopIteration.") from error
            return (self._collate or stack_samples)(samples)
