"""Names for the step's phases in `torch.profiler`."""

from contextlib import AbstractContextManager, nullcontext

import torch

_NO_SCOPE = nullcontext()


def profiled(phase: str) -> AbstractContextManager[object]:
    if not torch._C._autograd._profiler_enabled():  # A range costs microseconds even then.
        return _NO_SCOPE
    return torch.profiler.record_function(f"neutral_train.{phase}")
