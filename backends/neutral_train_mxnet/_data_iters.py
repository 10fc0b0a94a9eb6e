"""Passes over `mx.io` iterators that give each sample once.

These fill up their last batch with the first samples of the next pass. Those from C++ then start
that pass after them.
"""

from collections.abc import Iterator
from typing import Any

import numpy as np
from mxnet import io, nd
from mxnet.io.io import MXDataIter

from neutral_train.backend._patching import attribute
from neutral_train.errors import DataError


def start_pass(iterator: Any) -> Iterator[Any]:
    if isinstance(iterator, io.PrefetchingIter) and len(iterator.iters) == 1:
        return _prefetched_pass(iterator)
    if isinstance(iterator, MXDataIter) and _wraps_around(iterator):
        return _wrapping_pass(iterator)
    return _plain_pass(iterator)


def _plain_pass(iterator: Any) -> Iterator[Any]:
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
            yield _rows(batch, 0, -batch.pad, axis) if getattr(batch, "pad", 0) else batch


def shuffled_order(iterator: Any) -> Any:
    """An NDArrayIter shuffles its arrays themselves: once when it is made, then at each reset."""
    return getattr(iterator, "_order", np.array(iterator.idx))


def _prefetched_pass(prefetcher: Any) -> Iterator[Any]:
    """Its thread is left waiting. The iterators from C++ read ahead by themselves."""
    prefetcher.data_ready[0].wait()
    return start_pass(prefetcher.iters[0])


def _wraps_around(iterator: Any) -> bool:
    if str(iterator._settings.get("round_batch", True)) not in ("False", "false", "0"):
        return True
    if "path_imgrec" in iterator._settings:
        raise DataError(
            "With round_batch=False, MXNet fills the last batch with old images and does not say "
            "how many. Leave round_batch out: the padding is then dropped for you."
        )
    return False


class _Untouched(int):
    """Stands in a flag of the iterator's own, which any `reset` or `next` overwrites."""


def _wrapping_pass(iterator: Any) -> Iterator[Any]:
    if iterator.first_batch is not None:  # It is new, and a reset could skip samples.
        held = None
    else:
        if not isinstance(iterator._debug_at_begin, _Untouched):
            iterator.reset()
            for batch in iterator:  # Only a pass's end shows where the next one starts.
                _keep_padding(iterator, batch)
        held = iterator._padding
        iterator.reset()
    size = iterator.batch_size
    for batch in iterator:
        _keep_padding(iterator, batch)
        real = _rows(batch, 0, size - batch.pad) if batch.pad else batch
        if held is None:
            yield real
        elif (joined := _joined(held, real)).data[0].shape[0] > size:
            held = _rows(joined, size, None)
            yield _rows(joined, 0, size)
        else:
            held = None
            yield joined
    iterator._debug_at_begin = _Untouched()
    if held is not None:
        yield held


def _keep_padding(iterator: Any, batch: Any) -> None:
    iterator._padding = _rows(batch, -batch.pad, None) if batch.pad else None


def _rows(batch: Any, start: int, end: int | None, axis: int = 0) -> Any:
    """Copies, because the iterator writes its next batch into the same memory."""

    def cut(array: Any) -> Any:
        if array.stype != "default":
            return array[start:end].copy()
        return nd.slice_axis(array, axis if axis < array.ndim else 0, start, end)

    return io.DataBatch(list(map(cut, batch.data)), list(map(cut, batch.label or ())), pad=0)


def _joined(first: Any, second: Any) -> Any:
    data, label = (
        [nd.concat(*pair, dim=0) for pair in zip(*arrays, strict=True)]
        for arrays in ((first.data, second.data), (first.label, second.label))
    )
    return io.DataBatch(data, label, pad=0)
