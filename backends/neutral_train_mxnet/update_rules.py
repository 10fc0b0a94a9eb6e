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
from neutral_train_mxnet.multi_tensor import (
    SGDUpdate,
    ShapeAndType,
    apply_sgd,
    apply_sgd_call,
    flush_subnormal,
    split_into_calls,
)


class Update(NamedTuple):
    weight: Array
    gradient: Array
    slots: dict[str, Any]
    lr: float
    weight_decay: float
    kind: ShapeAndType  # The Parameter mostly knows it. Asking the array is a call into MXNet.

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
    """MXNet's momentum operator folds the rate into its buffer, which then lags a schedule."""
    for positions in split_into_calls(tuple(update.kind for update in updates)):
        call = [updates[index] for index in positions]
        if any(u.weight_decay for u in call):  # gradient += weight_decay * weight
            apply_sgd_call([SGDUpdate(u.gradient, u.weight, -u.weight_decay) for u in call])
        directions = [u.gradient for u in call]
        if spec.momentum:  # buffer = momentum * buffer + gradient
            pairs = [(u.slot("momentum_buffer"), u.gradient) for u in call]
            apply_sgd_call([SGDUpdate(b, g, -1.0, spec.momentum - 1) for b, g in pairs])
            if spec.nesterov:  # gradient += momentum * buffer
                apply_sgd_call([SGDUpdate(g, b, -spec.momentum) for b, g in pairs])
            else:
                directions = [buffer for buffer, _ in pairs]
        steps = zip(call, directions, strict=True)
        apply_sgd_call([SGDUpdate(u.weight, direction, u.lr) for u, direction in steps])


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
            lr=flush_subnormal(update.lr * correction2 / correction1),
            beta1=beta1,
            beta2=beta2,
            epsilon=flush_subnormal(spec.eps * correction2),
            wd=update.weight_decay,
            out=update.weight,
        )


def _adamw(spec: optim.AdamW, updates: list[Update]) -> None:
    # MXNet's own AdamW operators follow another rule, and its multi-array one is wrong in float64.
    apply_sgd(
        [SGDUpdate(u.weight, u.weight, u.lr * u.weight_decay) for u in updates if u.weight_decay]
    )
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
            epsilon=flush_subnormal(spec.eps),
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
