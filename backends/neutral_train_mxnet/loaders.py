"""What resuming and splitting need to know about Gluon's DataLoader and `mx.io.NDArrayIter`."""

from collections.abc import Iterable
from typing import Any

import numpy as np
from mxnet import io, nd
from mxnet.gluon import data
from mxnet.io.utils import _getdata_by_idx

from neutral_train.backend.contracts import Array, LoaderParts
from neutral_train_mxnet.data_iters import shuffled_order, source_of

_SHUFFLES = {data.SequentialSampler: False, data.RandomSampler: True}


def samplers(loader: object) -> list[Any]:
    if not isinstance(loader, data.DataLoader):
        return []
    batches = getattr(loader, "_batch_sampler", None)  # A subclass may have neither.
    return [batches, getattr(batches, "_sampler", None), getattr(loader, "_dataset", None)]


def loader_parts(loader: Any) -> LoaderParts | None:
    if type(loader) is io.NDArrayIter:
        sums = _sorted_sums(loader)
        return sums and LoaderParts(data.ArrayDataset(*sums), loader.batch_size, loader.shuffle)
    if not (parts := samplers(loader)) or parts[2] is None:
        return None
    batches, sampler, dataset = parts
    is_plain = (
        type(loader).__iter__ is data.DataLoader.__iter__
        and type(batches) is data.BatchSampler
        and type(sampler) in _SHUFFLES
        and len(sampler) == len(dataset)
    )
    shuffle = _SHUFFLES[type(sampler)] if is_plain else None
    drop_last = getattr(batches, "_last_batch", "keep") != "keep"
    size, collate = getattr(batches, "_batch_size", None), loader._batchify_fn
    # The default differs with the number of workers.
    is_default = getattr(collate, "__module__", None) == data.DataLoader.__module__
    collate = None if is_default else collate
    return LoaderParts(dataset, size, shuffle, drop_last, collate=collate, sampler=batches)


def _sorted_sums(iterator: Any) -> Any:
    """Stands for the samples, which have been shuffled in place."""
    arrays = [array for _, array in (*iterator.data, *iterator.label)]
    if not all(type(a) is nd.NDArray and a.shape[0] == iterator.num_data for a in arrays):
        return None
    rows = (array.asnumpy().reshape(iterator.num_data, -1) for array in arrays)
    return [np.sort(each.sum(axis=1, dtype=np.float64)) for each in rows]


class _LoaderCopy(data.DataLoader):
    def __del__(self) -> None:
        """The workers are the original's."""


def with_batch_sampler(loader: Any, sampler: Iterable[list[int]]) -> Any:
    if getattr(type(loader), "__iter__", None) is not data.DataLoader.__iter__:
        return None
    copied: Any = object.__new__(_LoaderCopy)
    vars(copied).update(vars(loader), _batch_sampler=sampler, _iter=None, auto_reload=False)
    return copied


def dataset_arrays(dataset: Any) -> list[Array] | None:
    is_in_arrays = type(dataset) is data.ArrayDataset and all(
        isinstance(part, (np.ndarray, nd.NDArray)) for part in dataset._data
    )
    return list(dataset._data) if is_in_arrays else None


def loader_state(loader: Any) -> Any:
    if hasattr(loader := source_of(loader), "_made_by"):
        return getattr(loader, "_num_passes", 0)
    if isinstance(loader, io.NDArrayIter):
        return (
            {"idx": loader.idx.copy(), "order": shuffled_order(loader)} if loader.shuffle else None
        )
    # With last_batch="rollover", the samples left over from the last pass.
    left_over = getattr(getattr(loader, "_batch_sampler", None), "_prev", None)
    return None if left_over is None else [int(index) for index in left_over]


def load_loader_state(loader: Any, state: Any) -> None:
    now, loader = loader_state(loader), source_of(loader)
    if isinstance(now, int) and isinstance(state, int):
        loader._num_passes = state
    elif isinstance(now, list) and isinstance(state, list):
        loader._batch_sampler._prev = list(state)
    elif isinstance(now, dict) and isinstance(state, dict) and len(state["idx"]) == len(now["idx"]):
        moves = np.argsort(now["order"])[state["order"]]
        loader.data, loader.label = (_getdata_by_idx(a, moves) for a in (loader.data, loader.label))
        loader.idx, loader._order = state["idx"].copy(), state["order"]


def loader_caveat(loader: Any) -> str | None:
    if isinstance(loader, data.DataLoader):
        unseeded = "Gluon's workers are not seeded, so random transforms in them will differ."
        return unseeded if loader._num_workers else None
    if isinstance(source_of(loader), io.NDArrayIter) or hasattr(source_of(loader), "_made_by"):
        return None
    return "this mx.io iterator keeps an order of its own, which cannot be saved."
