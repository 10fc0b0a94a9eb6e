"""Copies what an update will change, and measures the gradients, in one call that does not wait.

No operator of MXNet's skips an update on a condition. So it is made, and undone if it was bad.
"""

from collections.abc import Sequence

import numpy as np
from mxnet import autograd, nd, sym

from neutral_train.backend.contracts import Array
from neutral_train_mxnet.host_views import is_on_host

# In elements. Beyond these, the copy costs more time than the wait, or too much of a GPU's memory.
_MOST_ON_HOST, _MOST_ON_A_GPU = 2**20, 2**26


class Backup:
    """`kept` is copied. The report holds the losses, and the sum of squares of each `measured`."""

    def __init__(self, kept: list[Array], measured: list[Array], num_losses: int) -> None:
        self._kept, self._arrays = kept, list({id(a): a for a in (*kept, *measured)}.values())
        names = {id(array): sym.var(f"array{n}") for n, array in enumerate(self._arrays)}
        losses = [sym.var(f"loss{n}") for n in range(num_losses)]
        squares = sym.multi_sum_sq(*(names[id(a)] for a in measured), num_arrays=len(measured))
        copies = [sym.identity(names[id(array)]) for array in kept]
        graph = sym.Group([*copies, sym.concat(sym.BlockGrad(squares), *losses, dim=0)])
        order = {name: n for n, name in enumerate(s.name for s in (*names.values(), *losses))}
        self._order = [order[name] for name in graph.list_inputs()]
        self._run = nd.CachedOp(graph, [("static_alloc", True), ("static_shape", True)])
        self._outputs = [
            *map(nd.zeros_like, kept),
            nd.zeros(len(measured) + num_losses, kept[0].ctx),
        ]

    @staticmethod
    def suits(kept: Sequence[Array], others: Sequence[Array]) -> bool:
        context = kept[0].ctx
        is_plain = all(
            type(a) is nd.NDArray and a.dtype is np.float32 and a.ctx == context
            for a in (*kept, *others)
        )
        most = _MOST_ON_HOST if is_on_host(kept[0]) else _MOST_ON_A_GPU
        return is_plain and sum(array.size for array in kept) <= most

    def take(self, losses: Sequence[Array]) -> None:
        inputs = [*self._arrays, *losses]
        self._run(*[inputs[n] for n in self._order], out=self._outputs)

    def report(self) -> list[float]:
        numbers: list[float] = self._outputs[-1].asnumpy().tolist()
        return numbers

    def put_back(self) -> None:
        with autograd.pause():
            for array, copy in zip(self._kept, self._outputs, strict=False):
                copy.copyto(array)
