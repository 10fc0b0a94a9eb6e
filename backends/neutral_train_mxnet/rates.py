"""A `gluon.Trainer`'s rate, and MXNet's and GluonCV's schedulers as clocks."""

import copy
import logging
import math
from collections.abc import Sequence
from typing import Any

import mxnet as mx
from mxnet import gluon

from neutral_train.backend.contracts import Clock, Rates
from neutral_train.backend.helpers import type_name
from neutral_train.errors import UsageError
from neutral_train_mxnet.multi_tensor import flush_subnormal

_log = logging.getLogger("neutral_train")

_DEFAULT_RATE = 0.01  # Of MXNet's optimizers and schedulers alike.


class _FixedRate:
    """Takes the place of a scheduler inside an optimizer, so that warmup can set the rate."""

    def __init__(self, scheduler: mx.lr_scheduler.LRScheduler, rate: float) -> None:
        self.scheduler = scheduler
        self.rate = rate

    def __call__(self, num_update: int) -> float:
        return self.rate


class MXNetRates(Rates):
    def __init__(self, native: Any) -> None:
        if not isinstance(native, gluon.Trainer):
            raise UsageError(
                "A Gluon model needs a gluon.Trainer or a spec from nt.optim, "
                f"not {type_name(native)}."
            )
        self.native = native

    def get_rates(self) -> list[float]:
        return [float(self.native.learning_rate)]

    def set_rates(self, rates: Sequence[float]) -> None:
        optimizer, rate = self.native.optimizer, flush_subnormal(rates[0])
        if optimizer.lr_scheduler is None:
            optimizer.lr = rate
        else:
            optimizer.lr_scheduler = _FixedRate(self.attached_scheduler(), rate)

    def hand_back(self) -> None:
        self.native.optimizer.lr_scheduler = self.attached_scheduler()

    def attached_scheduler(self) -> Any:
        attached = self.native.optimizer.lr_scheduler
        return attached.scheduler if isinstance(attached, _FixedRate) else attached


class MXNetClock(Clock):
    def __init__(self, scheduler: Any, rates: Rates | None) -> None:
        if not isinstance(scheduler, mx.lr_scheduler.LRScheduler):
            raise UsageError(f"{type_name(scheduler)} is not a learning-rate scheduler.")
        self._original = copy.deepcopy(scheduler)  # Calling a scheduler changes it.
        self._first_count = 0
        if rates is not None and rates.attached_scheduler() is scheduler:
            self._first_count = rates.native.optimizer.num_update
            rates = None
        given = rates.get_rates() if rates is not None else [_peak_rate(scheduler)]
        base = self._settle_base_rate(given[0])
        # Further groups keep their proportion to the first.
        self._proportions = [rate / given[0] if given[0] else 1.0 for rate in given]
        self.base_rates = [base * proportion for proportion in self._proportions]
        self.rewind()

    def _settle_base_rate(self, optimizer_rate: float) -> float:
        scheduler = self._original
        own = _peak_rate(scheduler)
        name = type(scheduler).__name__
        if own == _DEFAULT_RATE != optimizer_rate and not hasattr(scheduler, "schedulers"):
            _log.warning(
                "%s has MXNet's default base rate, %g, so it takes the optimizer's %g instead.",
                *(name, own, optimizer_rate),
            )
            for attribute in ("base_lr", "base_lr_orig", "warmup_final_lr"):
                setattr(scheduler, attribute, optimizer_rate)
            return optimizer_rate
        if not any(math.isclose(optimizer_rate, r, rel_tol=1e-6) for r in (own, _DEFAULT_RATE)):
            raise UsageError(
                f"{name} has the base rate {own:g}, and the optimizer has {optimizer_rate:g}. Give "
                "both the one that you mean."
            )
        return own

    def rates(self) -> list[float]:
        # MXNet numbers updates from 1, and its schedulers' milestones assume so.
        rate = float(self._scheduler(self._count + 1))
        return [rate * proportion for proportion in self._proportions]

    def advance(self, metric: float | None) -> None:
        self._count += 1

    def rewind(self) -> None:
        self._scheduler = copy.deepcopy(self._original)
        self._count = self._first_count


def _peak_rate(scheduler: mx.lr_scheduler.LRScheduler) -> float:
    parts = getattr(scheduler, "schedulers", [scheduler])  # GluonCV's LRSequential has parts.
    return float(max(getattr(part, "base_lr_orig", part.base_lr) for part in parts))
