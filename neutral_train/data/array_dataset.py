"""A dataset that is already in memory."""

from typing import Any

from neutral_train.backend.values import to_numpy
from neutral_train.errors import DataError


class ArrayDataset:
    """Sample i is `(a[i], b[i], ...)`. A Loader takes a whole batch from it in one indexing."""

    def __init__(self, *arrays: Any) -> None:
        self._arrays = [to_numpy(array) for array in arrays]
        lengths = [len(array) if array.ndim else None for array in self._arrays]
        if len(set(lengths)) != 1 or None in lengths:
            raise DataError(f"ArrayDataset needs arrays of one length, but got lengths {lengths}.")

    def __len__(self) -> int:
        return len(self._arrays[0])

    def __getitem__(self, index: Any) -> tuple[Any, ...]:
        return tuple(array[index] for array in self._arrays)
