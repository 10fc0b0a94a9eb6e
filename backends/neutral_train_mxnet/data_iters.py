"""Passes over `mx.io` iterators that give each sample once.

These fill up their last batch with the first samples of the next pass. Those from C++ then start
that pass after them, and go on to report the same `pad` for full batches.
"""

from collections.abc import Iterator
from typing import Any

import numpy as np
from mxnet import io, nd
from numpy.typing import NDArray

from neutral_train.backend.helpers import attribute, derive_seed

_SEEDS = ("seed", "seed_aug", "shuffle_chunk_seed")


def source_of(iterator: io.DataIter) -> io.DataIter:
    """A prefetcher's thread is left waiting. The iterators from C++ read ahead by themselves."""
    if isinstance(iterator, io.PrefetchingIter) and len(iterator.iters) == 1:
        iterator.data_ready[0].wait()
        return iterator.iters[0]
    return iterator


def start_pass(iterator: io.DataIter) -> Iterator[io.DataBatch]:
    iterator = source_of(iterator)
    return _new_pass(iterator) if hasattr(iterator, "_made_by") else _plain_pass(iterator)


def _new_pass(iterator: io.DataIter) -> Iterator[io.DataBatch]:
    number, own = getattr(iterator, "_num_passes", 0), iterator._made_by.keywords
    iterator._num_passes = number + 1
    settings: dict[str, Any] = {"round_batch": True}  # Or it would not tell of its padding.
    if "path_imgrec" in own:
        settings["verbose"] = False
        for name in _SEEDS if number else ():
            settings[name] = derive_seed(name, own.get(name, 0), number) >> 2
    return map(_unpadded, iterator._made_by(**settings))


def _plain_pass(iterator: io.DataIter) -> Iterator[io.DataBatch]:
    # With "roll_over", `pad` counts real samples.
    handling = getattr(iterator, "last_batch_handle", None)
    with attribute(iterator, "last_batch_handle", "pad" if handling == "roll_over" else handling):
        is_shuffled = isinstance(iterator, io.NDArrayIter) and iterator.shuffle
        order = shuffled_order(iterator) if is_shuffled else None
        iterator.reset()
        if order is not None:
            iterator._order = order[iterator.idx]
        axis = getattr(iterator, "layout", "N").find("N")
        for batch in iterator:
            yield _unpadded(batch, axis)


def shuffled_order(iterator: io.NDArrayIter) -> NDArray[np.int64]:
    """An NDArrayIter shuffles its arrays themselves: once when it is made, then at each reset."""
    return getattr(iterator, "_order", np.array(iterator.idx))


def _unpadded(batch: io.DataBatch, axis: int = 0) -> io.DataBatch:
    if not getattr(batch, "pad", 0):
        return batch

    def cut(array: nd.NDArray) -> nd.NDArray:
        if 0 < axis < array.ndim:
            return nd.slice_axis(array, axis, 0, -batch.pad)
        return array[: array.shape[0] - batch.pad]

    return io.DataBatch(list(map(cut, batch.data)), list(map(cut, batch.label or ())), pad=0)
