"""The loss, the gradients and a few updates of one model."""

import math
from typing import Any

import numpy as np

from neutral_train import optim
from neutral_train.debug.model_probe import on_host
from neutral_train.engine.objective import TOTAL_LOSS
from neutral_train.parity.evidence import Pass, Weights
from neutral_train.parity.subject import Guide, Subject
from neutral_train.utils.nested import leaves

PROJECTION = "projection"
OWN_LOSS = "own"
_MOMENTUM, _DECAY = 0.875, 2.0**-6  # Exact in float32, which MXNet's kernels round them to.
_STEP_SIZE = 1e-3  # Of the first update, against the weights.


def loss_of(subject: Subject, output: Any, targets: list[Any]) -> Any:
    """Without a loss function, each output is weighted by its target: every element counts."""
    look = subject.look
    if subject.loss_fn is not None:
        return look.objective(subject.loss_fn).losses_of(output, look.place(targets))[TOTAL_LOSS]
    arrays = (leaf for leaf in leaves(output) if look.arrays.is_array(leaf))
    terms = [
        look.arrays.mean(
            array
            * look.arrays.from_numpy(
                factors.reshape(array.shape).astype(on_host(array).dtype),
                look.arrays.device_of(array),
            )
        )
        for array, factors in zip(arrays, targets, strict=False)
        if look.arrays.is_float(array)
    ]
    return sum(terms[1:], terms[0])


def gradients_of(
    subject: Subject, targets: list[Any], guide: Guide | None = None
) -> tuple[float, Weights]:
    """Return the loss, and a gradient under every name of each trainable parameter."""
    results: list[Any] = []

    def differentiate(output: Any) -> None:
        loss = loss_of(subject, output, targets)
        results.extend(on_host([loss, subject.look.inspector.gradients(loss)[0]]))

    subject.trace(Pass("train", True), guide, differentiate)
    loss, found = results
    entries = (e for unit in subject.units for e in unit.entries.values() if e.is_trainable)
    return loss.item(), {e.name: found.get(e.tied_to, np.zeros(e.shape)) for e in entries}


def rate_for(weights: Weights, gradients: Weights) -> float:
    size, slope = (
        math.hypot(*(np.linalg.norm(each[name]) for name in gradients))
        for each in (weights, gradients)
    )
    return (
        2.0 ** min(0, round(math.log2(_STEP_SIZE * size / slope)))
        if 0 < size * slope < math.inf
        else 2.0**-10
    )


def updates_of(
    subject: Subject, targets: list[Any], rate: float, steps: int
) -> tuple[list[float], Weights]:
    """Return the loss before each update, and how far each weight and statistic has moved."""
    look, losses = subject.look, []
    before = look.weights()
    optimizer = look.backend.optimizer(optim.SGD(rate, _MOMENTUM, _DECAY), look.model)
    optimizer.zero_gradients()
    for _ in range(steps):
        with look.inspector.mode(True, True):
            loss = loss_of(subject, subject.forward(), targets)
        losses.append(on_host(loss).item())
        optimizer.backward(loss, 1.0)
        optimizer.step()
        optimizer.zero_gradients()
    return losses, {n: w - before[n] for n, w in look.weights().items() if w.dtype.kind == "f"}


def freeze_group_norms(subject: Subject) -> None:
    """Gluon's has parameters for each group and PyTorch's for each channel, so they train apart."""
    units = (unit for unit in subject.units if unit.kind == "group_norm")
    subject.look.inspector.freeze([entry.name for unit in units for entry in unit.entries.values()])
