"""Evaluates a sharded model on shares of unequal length.

Each of its forward passes needs every rank. One that has run out repeats an input, and drops the
result.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

from neutral_train.backend.contracts import Arrays, Model
from neutral_train.backend.values import on_host
from neutral_train.distributed.connection import whole_world
from neutral_train.engine.placement import Placement

_PURPOSE = "a forward pass of the sharded model, which needs every rank"

_open: ContextVar["_Lockstep | None"] = ContextVar("lockstep", default=None)


class _Lockstep:
    def __init__(self, model: Model, arrays: Arrays) -> None:
        self.model, self._place = model, Placement(arrays, model.device)
        self._ranks, self._is_padding = whole_world(), False
        self._last: Any = None

    def note_call(self, *args: Any, **kwargs: Any) -> None:
        if not self._is_padding:
            self._last = args, kwargs
            self._meet(has_batch=True)

    def _meet(self, has_batch: bool) -> bool:
        """Return whether any rank has one."""
        own = [has_batch, self._last is not None]
        have_batches, have_had = zip(*self._ranks.exchange_json(own, _PURPOSE), strict=True)
        if any(have_batches) and not all(have_had):
            giver = have_batches.index(True)
            sent = on_host(self._last) if self._ranks.rank == giver else None
            received = self._ranks.exchange(sent, _PURPOSE)[giver]
            self._last = self._last or self._place(received)
        return any(have_batches)

    def keep_up(self, after_each: Callable[[], object]) -> None:
        while self._meet(has_batch=False):
            self._is_padding = True
            try:
                self.model.forward(*self._last[0], **self._last[1])
            finally:
                self._is_padding = False
            after_each()


@contextmanager
def in_lockstep(
    model: Model, arrays: Arrays, after_padding: Callable[[], object] = lambda: None
) -> Iterator[None]:
    """On leaving, call a sharded model for as long as other ranks do. Any other is left alone."""
    outer = _open.get()
    if not model.is_sharded:
        yield
    elif outer is not None and outer.model.native is model.native:
        yield
        outer.keep_up(after_padding)
    else:
        token = _open.set(own := _Lockstep(model, arrays))
        try:
            with model.before_each_forward(own.note_call):
                yield
                own.keep_up(after_padding)
        finally:
            _open.reset(token)
