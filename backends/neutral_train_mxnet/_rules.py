"""PyTorch's update rules, composed from MXNet's fused operators.

Slots carry PyTorch's names and meanings, so the state is the same on both backends. A rule may
overwrite the gradients.
"""

import math
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
from mxnet import nd

from neutral_train import optim
from neutral_train.backend.contracts import Array
from neutral_train.errors import UsageError
from neutral_train_mxnet._rates import representable

_MOST_ARRAYS_PER_CALL = 60  # MXNet's limit. It does not check.
_CALL_COST = 30_000  # In elements: about what the kernel gets through while Python makes a call.


class Update(NamedTuple):
    weight: Array
    gradient: Array
    slots: dict[str, Any]
    lr: float
    weight_decay: float

    def slot(self, name: str) -> Array:
        if name not in self.slots:
            self.slots[name] = nd.zeros_like(self.weight)
        return self.slots[name]


Rule = Callable[[Any, list[Update]], None]


def _calls(updates: list[Update]) -> Iterator[list[Update]]:
    """Split `updates` into lists for the multi-array SGD operators.

    Their kernel visits every array of a call as often as the largest has elements, so an array
    joins a call only where that wastes less than a call of its own would cost.
    """
    call: list[Update] = []
    largest, call_type = 0, None
    for size, update in sorted(((u.weight.size, u) for u in updates), key=lambda pair: -pair[0]):
        dtype = update.weight.dtype
        full = len(call) == _MOST_ARRAYS_PER_CALL
        if call and (full or largest - size > _CALL_COST or dtype != call_type):
            yield call
            call = []
        if not call:
            largest, call_type = size, dtype
        call.append(update)
    if call:
        yield call


def _descend(
    weights: list[Array], directions: list[Array], lrs: list[float], decays: list[float]
) -> None:
    """weight -= lr * (direction + decay * weight)"""
    pairs = [array for pair in zip(weights, directions, strict=True) for array in pair]
    nd.multi_sgd_update(*pairs, lrs=lrs, wds=decays, num_weights=len(weights), out=weights)


def _sgd(spec: optim.SGD, updates: list[Update]) -> None:
    for call in _calls(updates):
        weights, gradients = [u.weight for u in call], [u.gradient for u in call]
        lrs, decays = [u.lr for u in call], [u.weight_decay for u in call]
        if not spec.momentum:
            _descend(weights, gradients, lrs, decays)
            continue
        # MXNet folds the rate into its buffer, which then lags a schedule. At a rate of -1 the
        # buffer is PyTorch's; the weights that this call computes are thrown away.
        buffers = [u.slot("momentum_buffer") for u in call]
        nd.multi_sgd_mom_update(
            *(
                array
                for triple in zip(weights, gradients, buffers, strict=True)
                for array in triple
            ),
            lrs=[-1.0] * len(call),
            wds=decays,
            momentum=spec.momentum,
            num_weights=len(call),
            out=[nd.empty(w.shape, w.context, w.dtype) for w in weights]
            if spec.nesterov
            else gradients,
        )
        if spec.nesterov:
            _descend(weights, gradients, lrs, decays)
            lrs = [representable(lr * spec.momentum) for lr in lrs]
        _descend(weights, buffers, lrs, [0.0] * len(call))


def _adam(spec: optim.Adam, updates: list[Update]) -> None:
    # The kernel takes float32 betas. Correcting with other values would bias every step.
    beta1, beta2 = (float(np.float32(beta)) for beta in spec.betas)
    for update in updates:
        step = update.slots["step"] = update.slots.get("step", 0) + 1
        correction1, correction2 = 1 - beta1**step, math.sqrt(1 - beta2**step)
        nd.adam_update(
            update.weight,
            update.gradient,
            update.slot("exp_avg"),
            update.slot("exp_avg_sq"),
            lr=representable(update.lr * correction2 / correction1),
            beta1=beta1,
            beta2=beta2,
            epsilon=representable(spec.eps * correction2),
            wd=update.weight_decay,
            out=update.weight,
        )


_RULES: dict[type, Rule] = {optim.SGD: _sgd, optim.Adam: _adam}


def rule_for(spec: optim.OptimizerSpec) -> tuple[str, Rule]:
    for kind in type(spec).__mro__:
        if kind in _RULES:
            return kind.__name__, _RULES[kind]
    raise UsageError(f"The MXNet backend has no rule for {type(spec).__name__}.")
