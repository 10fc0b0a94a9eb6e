"""A dataset that is already in memory."""

from typing import Any

from neutral_train.backend.values import to_numpy
from neutral_train.errors import DataError


class ArrayDataset:
    """A dataset of arrays in memory, like PyTorch's `TensorDataset`.

    Sample i is the tuple `(a[i], b[i], ...)`. A `Loader` without `collate` takes a whole batch from
    it in one indexing.

    Args:
        *arrays: Arrays of NumPy or of either framework. They are held as NumPy arrays.

    Raises:
        DataError: Their first axes differ in length.

    Example:
        >>> dataset = ArrayDataset([[1, 2], [3, 4], [5, 6]], [0, 1, 0])
        >>> len(dataset), [part.tolist() for part in dataset[1]]
        (3, [[3, 4], 1])
    """

    def __init__(self, *arrays: Any) -> None:
        self._arrays = [to_numpy(array) for array in arrays]
        lengths = [len(array) if array.ndim else None for array in self._arrays]
        if len(set(lengths)) != 1 or None in lengths:
            raise DataError(f"ArrayDataset needs arrays of one length, but got lengths {lengths}.")

    def __len__(self) -> int:
        return len(self._arrays[0])

    def __getitem__(self, index: Any) -> tuple[Any, ...]:
        return tuple(array[index] for array in self._arrays)
