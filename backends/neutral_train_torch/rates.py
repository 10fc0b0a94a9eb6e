"""An optimizer's rates, and PyTorch's schedulers as clocks."""

import copy
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.optim.lr_scheduler import LRScheduler, OneCycleLR, ReduceLROnPlateau

from neutral_train.backend.contracts import Clock, Rates
from neutral_train.backend.helpers import type_name
from neutral_train.errors import UsageError


class TorchRates(Rates):
    native: torch.optim.Optimizer

    def __init__(self, native: object) -> None:
        if not isinstance(native, torch.optim.Optimizer):
            raise UsageError(
                "A PyTorch model needs a torch.optim optimizer or a spec from nt.optim, "
                f"not {type_name(native)}."
            )
        self.native = native

    def get_rates(self) -> list[float]:
        return _rates_of(self.native.param_groups)

    def set_rates(self, rates: Sequence[float]) -> None:
        _set_rates(self.native.param_groups, rates)


def _rates_of(groups: list[dict[str, Any]]) -> list[float]:
    # Optimizers that choose their own step size may have no rate.
    return [float(group.get("lr") or 0.0) for group in groups]


def _set_rates(groups: list[dict[str, Any]], rates: Sequence[float]) -> None:
    # A group added after the schedule was made keeps its own rate.
    for group, rate in zip(groups, rates, strict=False):
        if type(old := group.get("lr")) is not float and isinstance(old, torch.Tensor):
            old.fill_(rate)
        elif old is not None:
            group["lr"] = rate


class _WeakReference(weakref.ref[Any]):
    def __reduce__(self) -> tuple[Any, ...]:
        """A scheduler that holds a clock can still be copied and pickled."""
        return (_WeakReference, (self() or set(),))  # A dead reference stays dead.


class TorchClock(Clock):
    def __init__(self, scheduler: object, rates: Rates | None) -> None:
        if not isinstance(scheduler, LRScheduler):
            raise UsageError(f"{type_name(scheduler)} is not a learning-rate scheduler.")
        if rates is None or rates.native is not scheduler.optimizer:
            raise UsageError(
                f"This {type(scheduler).__name__} was made for another optimizer. Build it on the "
                "optimizer that you train with, or use nt.schedules, which fit any optimizer."
            )
        self._scheduler: Callable[[], Any] = _WeakReference(scheduler)
        self._optimizer: Callable[[], Any] = _WeakReference(scheduler.optimizer)
        self.needs_metric = isinstance(scheduler, ReduceLROnPlateau)
        if isinstance(scheduler, OneCycleLR):
            self.total_steps = scheduler.total_steps
        self._rates = self._first_rates = rates.get_rates()
        groups = scheduler.optimizer.param_groups
        self.base_rates = [float(group.get("initial_lr", group["lr"])) for group in groups]
        self._first_state = copy.deepcopy(scheduler.state_dict())
        # The cyclic schedulers move momentum as well as the rate.
        self._first_momenta = [
            {key: group[key] for key in ("momentum", "betas") if key in group} for group in groups
        ]
        # Otherwise a step taken to look ahead or to resume draws a warning about call order.
        scheduler.optimizer._opt_called = True

    def rates(self) -> list[float]:
        return self._rates

    def advance(self, metric: float | None) -> None:
        scheduler, groups = self._scheduler(), self._optimizer().param_groups
        if self.needs_metric and metric is None:
            return
        if isinstance(scheduler, OneCycleLR) and scheduler.last_epoch > scheduler.total_steps - 1:
            raise UsageError(
                f"OneCycleLR has run out after its {scheduler.total_steps} steps. Raise its "
                "total_steps to the length of the run."
            )
        # Most schedulers compute each rate from the previous one, which warmup has overwritten.
        if (in_use := _rates_of(groups)) != self._rates:
            _set_rates(groups, self._rates)
        try:
            scheduler.step(metric) if self.needs_metric else scheduler.step()
            self._rates = _rates_of(groups)
        finally:
            _set_rates(groups, in_use)

    def rewind(self) -> None:
        if (scheduler := self._scheduler()) is not None:  # An earlier run's may be gone.
            scheduler.load_state_dict(copy.deepcopy(self._first_state))
        self._rates = self._first_rates
        groups = self._optimizer().param_groups
        for group, momenta in zip(groups, self._first_momenta, strict=False):
            group.update(momenta)
