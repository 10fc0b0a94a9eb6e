"""Lets a block in NumPy mode be called on symbols, though it was never meant to be hybridized.

Such a block calls `np.concatenate` or `npx.relu` where a hybrid one would go through `F`.
"""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any
from unittest.mock import patch

import mxnet as mx
from mxnet import gluon, sym

_NAMESPACES = (
    (mx.np, sym.np),
    (mx.np.linalg, sym.np.linalg),
    (mx.np.random, sym.np.random),
    (mx.npx, sym.npx),
)
_zeros = sym.zeros


def _with_an_open_batch(shape: tuple[int, ...], **options: Any) -> sym.Symbol:
    """Gluon's recurrent layers write 0 for the batch of their first state, which here is -1."""
    return _zeros(tuple(length or -1 for length in shape), **options)


@contextmanager
def taking_symbols() -> Iterator[None]:
    with ExitStack() as undo:
        if mx.is_np_array():
            for eager, symbolic in _NAMESPACES:
                for name in set(vars(eager)) & set(symbolic.__all__):
                    undo.enter_context(patch.object(eager, name, getattr(symbolic, name)))
            undo.enter_context(patch.object(sym, "zeros", _with_an_open_batch))
            undo.enter_context(patch.object(gluon.Parameter, "data", lambda p, ctx=None: p.var()))
        yield
