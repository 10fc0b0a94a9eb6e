"""Modules around the user's model: for compiling, for several devices, or for adapters."""

import inspect
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from torch import nn
from torch.nn.parallel import DistributedDataParallel

from neutral_train.backend.helpers import attribute

_PASSES_ALL = [inspect.Parameter.VAR_POSITIONAL, inspect.Parameter.VAR_KEYWORD]


def outside_in(module: nn.Module) -> list[nn.Module]:
    """Return the wrappers for compiling and parallelism, and last the model in them."""
    is_parallel = isinstance(module, (nn.DataParallel, DistributedDataParallel))
    is_wrapper = is_parallel or "_orig_mod" in module._modules
    return [module, *(outside_in(next(module.children())) if is_wrapper else ())]


def signature_of(module: nn.Module) -> inspect.Signature | None:
    """A `forward(*args, **kwargs)` around one child, such as peft's, takes what that takes."""
    module = outside_in(module)[-1]
    try:
        signature = inspect.signature(module.forward)
    except (AttributeError, TypeError, ValueError):  # A traced module has none.
        return None
    kinds = [argument.kind for argument in signature.parameters.values()]
    children = list(module.children())
    return signature_of(children[0]) if kinds == _PASSES_ALL and len(children) == 1 else signature


@contextmanager
def passing_through(wrappers: list[nn.Module]) -> Iterator[None]:
    """Inside, each only calls the module that it wraps."""
    with ExitStack() as undo:
        for wrapper in wrappers:
            undo.enter_context(attribute(wrapper, "forward", next(wrapper.children()).__call__))
        yield


def as_one_forward_pass(ddp: DistributedDataParallel, step: Callable[[], Any], batch: Any) -> Any:
    """The wrapper averages gradients only after its own `forward`, which `step` may never call."""

    def run(*_: Any) -> Any:
        with passing_through([ddp]):
            return step()

    with attribute(ddp, "_run_ddp_forward", run):
        return ddp(batch)
