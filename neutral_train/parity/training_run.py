"""The loss, the gradients and a few updates of one model."""

import math
from typing import Any

import numpy as np

from neutral_train import optim
from neutral_train.debug.model_probe import tree_to_numpy
from neutral_train.engine.objective import TOTAL_LOSS
from neutral_train.parity.reference import ForwardPass, Weights
from neutral_train.parity.runner import LayerHook, ModelRunner
from neutral_train.utils.nested import leaves

PROJECTION = "projection"
OWN_LOSS = "own"
_MOMENTUM, _DECAY = 0.875, 2.0**-6  # Exact in float32, which MXNet's kernels round them to.
_STEP_SIZE = 1e-3  # Of the first update, against the weights.


def compute_loss(runner: ModelRunner, output: Any, targets: list[Any]) -> Any:
    """Without a loss function, each output is weighted by its target: every element counts."""
    probe, arrays = runner.probe, runner.probe.arrays
    if runner.loss_fn is not None:
        return probe.objective(runner.loss_fn).losses_of(output, probe.place(targets))[TOTAL_LOSS]
    terms = []
    for array, target in zip(filter(arrays.is_array, leaves(output)), targets, strict=False):
        if arrays.is_float(array):
            factors = target.reshape(array.shape).astype(tree_to_numpy(array).dtype)
            terms.append(arrays.mean(array * arrays.from_numpy(factors, arrays.device_of(array))))
    return sum(terms[1:], terms[0])


def loss_and_gradients(
    runner: ModelRunner, targets: list[Any], hook: LayerHook | None = None
) -> tuple[float, Weights]:
    """Return the loss, and a gradient under every name of each trainable parameter."""
    results: list[Any] = []

    def differentiate(output: Any) -> None:
        loss = compute_loss(runner, output, targets)
        results.extend(tree_to_numpy([loss, runner.probe.inspector.gradients(loss)[0]]))

    runner.trace(ForwardPass("train", True), hook, differentiate)
    loss, found = results
    entries = (e for layer in runner.layers for e in layer.entries.values() if e.is_trainable)
    return loss.item(), {e.name: found.get(e.tied_to, np.zeros(e.shape)) for e in entries}


def lr_for(weights: Weights, gradients: Weights) -> float:
    """Return a power of two by which the first update changes the weights only a little."""
    weight_norm, gradient_norm = (
        math.hypot(*(np.linalg.norm(each[name]) for name in gradients))
        for each in (weights, gradients)
    )
    if not 0 < weight_norm * gradient_norm < math.inf:
        return 2.0**-10
    return 2.0 ** min(0, round(math.log2(_STEP_SIZE * weight_norm / gradient_norm)))


def run_updates(
    runner: ModelRunner, targets: list[Any], lr: float, steps: int
) -> tuple[list[float], Weights]:
    """Return the loss before each update, and how far each weight and statistic has moved."""
    probe, losses = runner.probe, []
    before = probe.weights()
    optimizer = probe.backend.optimizer(optim.SGD(lr, _MOMENTUM, _DECAY), probe.model)
    optimizer.zero_gradients()
    for _ in range(steps):
        with probe.inspector.mode(True, True):
            loss = compute_loss(runner, runner.forward(), targets)
        losses.append(tree_to_numpy(loss).item())
        optimizer.backward(loss, 1.0)
        optimizer.step()
        optimizer.zero_gradients()
    return losses, {n: w - before[n] for n, w in probe.weights().items() if w.dtype.kind == "f"}


def freeze_group_norms(runner: ModelRunner) -> None:
    """Gluon's has parameters for each group and PyTorch's for each channel, so they train apart."""
    layers = (layer for layer in runner.layers if layer.kind == "group_norm")
    runner.probe.inspector.freeze([name for layer in layers for name in layer.entry_names])
