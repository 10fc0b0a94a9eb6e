"""One trace for each mode of a hybridized block.

Gluon traces `hybrid_forward` once, so a branch on `autograd.is_training()` stays as it was at the
first call. Here each block keeps a trace for each mode that it is called in, whoever calls it.
"""

from typing import Any

from mxnet import autograd, gluon

from neutral_train_mxnet.blocks import Block, walk

_TRACE_ATTRIBUTES = ("_cached_graph", "_cached_op", "_cached_op_args", "_in_format", "_out_format")


_generation = 0


def forget_all_traces() -> None:
    """A block does not know its parents, so a change to its layers outdates every trace."""
    global _generation
    _generation += 1


def trace_each_mode(model: Block) -> None:
    for _, block in walk(model):
        if isinstance(block, gluon.SymbolBlock):
            continue
        if isinstance(block, gluon.HybridBlock) and "_call_cached_op" not in vars(block):
            block._call_cached_op = _TracesByMode(block)


class _TracesByMode:
    """Stands in for one block's `_call_cached_op`. A closure would break copying the block."""

    def __init__(self, block: Block) -> None:
        self._block = block
        self._generation = _generation
        self._mode: object = None  # The mode of the trace that the block holds.
        self._other_traces: dict[object, list[Any]] = {}

    def __call__(self, *args: Any) -> Any:
        block = self._block
        if self._generation != _generation and not block._backend:
            self._generation = _generation
            block._clear_cached_op()
        if block._cached_op is None:  # Gluon dropped the trace, so the others are stale too.
            self._other_traces.clear()
        mode = (autograd.is_training(), autograd.is_recording())
        if mode != self._mode:
            self._switch_to(mode)
        return type(block)._call_cached_op(block, *args)

    def _switch_to(self, mode: object) -> None:
        block = self._block
        if block._cached_op is not None:
            if block._backend:  # A graph from `optimize_for` cannot be traced again.
                return
            self._other_traces[self._mode] = [getattr(block, name) for name in _TRACE_ATTRIBUTES]
        block._clear_cached_op()
        for name, value in zip(_TRACE_ATTRIBUTES, self._other_traces.pop(mode, []), strict=False):
            setattr(block, name, value)
        self._mode = mode
