"""PyTorch's update rules, composed from MXNet's fused operators.

Slots carry PyTorch's names and meanings, so the state is the same on both backends. A rule may
overwrite the gradients.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from mxnet import nd

from neutral_train import optim
from neutral_train.backend.contracts import Array
from neutral_train.errors import UsageError
from neutral_train_mxnet.fused import (
    Descent,
    Kind,
    descend,
    descend_together,
    representable,
    split_into_calls,
)


class Update(NamedTuple):
    weight: Array
    gradient: Array
    slots: dict[str, Any]
    lr: float
    weight_decay: float
    kind: Kind  # The Parameter mostly knows it. Asking the array is a call into MXNet.

    def slot(self, name: str) -> Array:
        if name not in self.slots:
            self.slots[name] = nd.zeros_like(self.weight)
        return self.slots[name]

    def count_step(self) -> int:
        step: int = self.slots.get("step", 0) + 1
        self.slots["step"] = step
        return step


Rule = Callable[[Any, list[Update]], None]


def _sgd(spec: optim.SGD, updates: list[Update]) -> None:
    positions = split_into_calls(tuple(update.kind for update in updates))
    calls = [[updates[index] for index in call] for call in positions]

    def follow_the_gradients() -> None:
        for call in calls:
            descend_together([Descent(u.weight, u.gradient, u.lr, u.weight_decay) for u in call])

    if not spec.momentum:
        follow_the_gradients()
        return
    for call in calls:
        _update_momentum(spec, call)
    if spec.nesterov:
        follow_the_gradients()
    share = spec.momentum if spec.nesterov else 1.0
    for call in calls:
        descend_together([Descent(u.weight, u.slot("momentum_buffer"), u.lr * share) for u in call])


def _update_momentum(spec: optim.SGD, call: list[Update]) -> None:
    """MXNet folds the rate into its buffer, which then lags a schedule.

    At a rate of -1 the buffer is PyTorch's. The weights that this computes are thrown away.
    """
    arrays = [array for u in call for array in (u.weight, u.gradient, u.slot("momentum_buffer"))]
    unused = [nd.zeros_like(u.weight) if spec.nesterov else u.gradient for u in call]
    decays = [u.weight_decay for u in call]
    if len(call) == 1:
        nd.sgd_mom_update(*arrays, lr=-1.0, wd=decays[0], momentum=spec.momentum, out=unused[0])
    else:
        options = {"momentum": spec.momentum, "num_weights": len(call), "out": unused}
        nd.multi_sgd_mom_update(*arrays, lrs=[-1.0] * len(call), wds=decays, **options)


def _adam(spec: optim.Adam, updates: list[Update]) -> None:
    # The kernel takes float32 betas. Correcting with other values would bias every step.
    beta1, beta2 = (float(np.float32(beta)) for beta in spec.betas)
    for update in updates:
        step = update.count_step()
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


def _adamw(spec: optim.AdamW, updates: list[Update]) -> None:
    # MXNet's own AdamW operators follow another rule, and its multi-array one is wrong in float64.
    descend([Descent(u.weight, u.weight, u.lr * u.weight_decay) for u in updates if u.weight_decay])
    _adam(spec, [update._replace(weight_decay=0.0) for update in updates])


def _rmsprop(spec: optim.RMSprop, updates: list[Update]) -> None:
    for update in updates:
        update.count_step()
        if spec.momentum or spec.centered:
            _rmsprop_by_element(spec, update)
            continue
        # Adam with no first moment and no bias correction. MXNet's RMSProp adds eps elsewhere.
        nd.adam_update(
            update.weight,
            update.gradient,
            nd.zeros_like(update.weight),
            update.slot("square_avg"),
            lr=update.lr,
            beta1=0.0,
            beta2=spec.alpha,
            epsilon=representable(spec.eps),
            wd=update.weight_decay,
            out=update.weight,
        )


def _rmsprop_by_element(spec: optim.RMSprop, update: Update) -> None:
    """No fused operator has these forms with PyTorch's rule."""
    weight, gradient, new_share = update.weight, update.gradient, 1 - spec.alpha
    if update.weight_decay:
        gradient = gradient + update.weight_decay * weight
    variance = update.slot("square_avg")
    variance += new_share * (gradient.square() - variance)
    if spec.centered:
        mean = update.slot("grad_avg")
        mean += new_share * (gradient - mean)
        variance = variance - mean.square()
    direction = gradient / (variance.sqrt() + spec.eps)
    if spec.momentum:
        buffer = update.slot("momentum_buffer")
        direction = nd.elemwise_add(spec.momentum * buffer, direction, out=buffer)
    weight -= update.lr * direction


_RULES: dict[type, Rule] = {
    optim.SGD: _sgd,
    optim.Adam: _adam,
    optim.AdamW: _adamw,
    optim.RMSprop: _rmsprop,
}


def rule_for(spec: optim.OptimizerSpec) -> tuple[str, Rule]:
    for kind in type(spec).__mro__:
        if kind in _RULES:
            return kind.__name__, _RULES[kind]
    raise UsageError(f"The MXNet backend has no rule for {type(spec).__name__}.")
