"""Which rules apply now. Outside a scope, none does."""

import functools
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar
from typing import NamedTuple

from mxnet import autograd

from neutral_train_mxnet.substitution import casts, gradients, heads, numpy_gradients, regions
from neutral_train_mxnet.substitution.call import Rule
from neutral_train_mxnet.substitution.casts import Casts


class Scope(NamedTuple):
    casts: Casts | None


_scope: ContextVar[Scope | None] = ContextVar("substitution", default=None)


def current_scope() -> Scope | None:
    return _scope.get()


@contextmanager
def within(scope: Scope | None) -> Iterator[None]:
    token = _scope.set(scope)
    try:
        yield
    finally:
        _scope.reset(token)


def substituting() -> AbstractContextManager[None]:
    """What is recorded in this scope has a true gradient."""
    return within(Scope(None))


def casting(to: Casts) -> AbstractContextManager[None]:
    """Like `substituting`, in mixed precision."""
    return within(Scope(to))


def in_training() -> bool:
    return bool(autograd.is_recording() or autograd.is_training())


@functools.cache
def rules_for(scope: Scope, is_training: bool) -> dict[str, Rule]:
    # Heads go in evaluation too: an unused label would fix the batch size.
    rules = heads.RULES | regions.RULES
    if is_training:
        rules |= {
            **gradients.RULES,
            **numpy_gradients.RULES,
            "IdentityAttachKLSparseReg": heads.refuse_penalty,
        }
    if scope.casts is not None:
        cast = functools.partial(casts.in_low_precision, scope.casts)
        rules |= dict.fromkeys(casts.OPERATORS, cast)
    return rules
