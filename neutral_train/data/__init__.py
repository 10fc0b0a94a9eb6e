"""A loader of NumPy batches that is the same on every backend."""

from neutral_train.data.array_dataset import ArrayDataset
from neutral_train.data.loader import Loader
from neutral_train.data.record_file import RecordFile

__all__ = ["ArrayDataset", "Loader", "RecordFile"]
