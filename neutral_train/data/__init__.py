"""A loader of NumPy batches that is the same on every backend."""

from neutral_train.data.array_dataset import ArrayDataset
from neutral_train.data.loader import Loader

__all__ = ["ArrayDataset", "Loader"]
