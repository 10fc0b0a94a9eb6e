"""Finds the ranks that share a pass over a loader: all of them, or this one alone."""

import sys
import traceback
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

from neutral_train.data import Loader
from neutral_train.distributed.communicator import LocalCommunicator
from neutral_train.distributed.connection import alone, world
from neutral_train.distributed.shares import noting_shares
from neutral_train.utils.seeds import derive_seed


@contextmanager
def ranks_that_call(function: str, loader: Any) -> Iterator[tuple[LocalCommunicator, str]]:
    """Yield the ranks, and the purpose of their messages. For use in `function` itself."""
    purpose = _name_the_call(function, loader) if world().world_size > 1 else ""
    # An EvalHook need not know of the shares that are put together here.
    with nullcontext() if world().are_all_at(purpose) else alone(), noting_shares():
        yield world(), purpose


def _name_the_call(function: str, loader: Any) -> str:
    """A call that only some ranks make must not be taken for the others' next one."""
    user = sys._getframe(4)  # Past `ranks_that_call`, its `__enter__` and `function`.
    callers = [(frame.f_code.co_name, line) for frame, line in traceback.walk_stack(user)]
    is_shared = isinstance(loader, Loader) and loader.split
    mark = derive_seed(str(callers), len(loader.dataset) if is_shared else "")
    return f"{function}() #{mark:08x} on line {callers[0][1]}, in {callers[0][0]}"
