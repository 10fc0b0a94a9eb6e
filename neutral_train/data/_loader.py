"""The Loader."""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from neutral_train import _random_state
from neutral_train._checks import check_bool, check_int, type_name
from neutral_train._seeds import derive_seed
from neutral_train.backend.registry import imported_backends
from neutral_train.data._array_dataset import ArrayDataset
from neutral_train.data._collate import stack_samples
from neutral_train.errors import DataError

__all__ = ["Loader"]


class Loader:
    """NumPy batches from anything with `__len__` and `__getitem__`.

    A batch depends only on `seed`, the epoch and its position: the global generators are seeded for
    each sample and put back afterwards. So random augmentation gives the same batches on every
    backend, with any number of `workers`, and after a resume.

    Each pass is a new epoch. `collate` takes a list of samples and returns the batch.

    >>> [batch.tolist() for batch in Loader(range(5), batch_size=2)]
    [[0, 1], [2, 3], [4]]
    """

    def __init__(
        self,
        dataset: Any,
        batch_size: int,
        shuffle: bool = False,
        *,
        seed: int = 0,
        drop_last: bool = False,
        workers: int = 0,
        collate: Callable[[list[Any]], Any] | None = None,
    ) -> None:
        if not (hasattr(dataset, "__len__") and hasattr(dataset, "__getitem__")):
            raise DataError(
                f"A Loader needs a dataset with __len__ and __getitem__, not {type_name(dataset)}. "
                "A stream of batches can go to the Trainer as it is."
            )
        self.dataset = dataset
        self.batch_size = check_int("batch_size", batch_size, 1)
        self.shuffle = check_bool("shuffle", shuffle)
        self.seed = check_int("seed", seed)
        self.drop_last = check_bool("drop_last", drop_last)
        self.workers = check_int("workers", workers)
        self._collate = collate
        self._epoch = 0
        self._first_batch = 0

    def __len__(self) -> int:
        full, left_over = divmod(len(self.dataset), self.batch_size)
        return full + (left_over > 0 and not self.drop_last)

    def set_epoch(self, epoch: int) -> None:
        """Choose the order and the augmentation of the next pass."""
        self._epoch = check_int("epoch", epoch)

    def seek(self, batch: int) -> None:
        """Start the next pass at batch number `batch`, without loading those before it."""
        self._first_batch = check_int("batch", batch)

    def __iter__(self) -> Iterator[Any]:
        epoch, positions = self._epoch, range(self._first_batch, len(self))
        self._epoch, self._first_batch = epoch + 1, 0
        order = np.arange(len(self.dataset))
        if self.shuffle:
            # RandomState, because NumPy promises to keep its stream across versions.
            np.random.RandomState(derive_seed(self.seed, "order", epoch)).shuffle(order)
        load = _BatchLoader(self, epoch, order)
        if not self.workers:
            return map(load, positions)
        from neutral_train.data._workers import map_in_workers

        return map_in_workers(load, positions, self.workers)


class _BatchLoader:
    """Loads one epoch's batches by position. A class, so that it can be sent to a worker."""

    def __init__(self, loader: Loader, epoch: int, order: NDArray[Any]) -> None:
        self._loader = loader
        self._epoch = epoch
        self._order = order
        self._draws_nothing = loader._collate is None and (
            type(loader.dataset) in (ArrayDataset, np.ndarray, list, tuple, range)
        )

    def __call__(self, position: int) -> Any:
        dataset, size = self._loader.dataset, self._loader.batch_size
        indices = self._order[position * size : (position + 1) * size]
        if self._draws_nothing:
            if isinstance(dataset, (ArrayDataset, np.ndarray)):
                return dataset[indices]
            return stack_samples([dataset[index] for index in indices.tolist()])
        backends = imported_backends()
        with _random_state.preserved(backends):
            samples = []
            for index in indices.tolist():
                seed = derive_seed(self._loader.seed, self._epoch, index)
                _random_state.seed_python_and_numpy(seed)
                for backend in backends:
                    backend.arrays.seed_host(seed)
                try:
                    samples.append(dataset[index])
                except StopIteration as error:  # It would pass for the end of the epoch.
                    raise DataError(f"dataset[{index}] raised StopIteration.") from error
            return (self._loader._collate or stack_samples)(samples)
