"""Whether the weights start well, get gradients and are optimised."""

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from neutral_train.backend.contracts import Optimizer
from neutral_train.debug.diagnosis_context import DiagnosisContext
from neutral_train.debug.finding import ERROR, WARNING, Finding
from neutral_train.debug.model_probe import tree_to_numpy
from neutral_train.utils.checks import listing

# How much a layer scales its input: the deviation of its weights, times the root of its fan-in.
_SMALLEST_GAIN, _LARGEST_GAIN = 2e-3, 5.0
_NUM_BATCHES = 4


def check_optimizer(
    context: DiagnosisContext, optimizers: Sequence[Optimizer]
) -> Iterator[Finding]:
    probe = context.probe
    parameters = probe.model.parameters()
    held = {name for optimizer in optimizers for name in optimizer.state_names()}
    if left_out := [n for n, each in parameters.items() if each.is_trainable and n not in held]:
        yield Finding(
            "optimizer",
            ERROR,
            f"The optimizer leaves out {listing(left_out)}, which will never change. Build it from "
            "all the parameters, after any layer is replaced; or use nt.freeze_module on them.",
        )
    num_outside = sum(len(optimizer.state().get("outside", ())) for optimizer in optimizers)
    if probe.backend.is_model(context.loss_fn):
        num_outside -= len(probe.backend.model(context.loss_fn).parameters())
    if num_outside > 0:
        yield Finding(
            "optimizer",
            WARNING,
            f"The optimizer holds {num_outside} parameters that belong to another model, or to a "
            "layer that was replaced. Unless the loss uses them, build the optimizer again.",
        )


def check_initialisation(
    context: DiagnosisContext, weights: Mapping[str, NDArray[Any]]
) -> Iterator[Finding]:
    probe, constant, scaled = context.probe, [], []
    for name, parameter in probe.model.parameters().items():
        values = weights.get(name)
        if values is None or values.ndim < 2 or values.size < 2 or not parameter.is_trainable:
            continue
        kind = probe.describe(probe.owner(name)).kind
        if kind not in ("dense", "conv", "embedding", "conv_transpose", "lstm", "gru", "rnn"):
            continue
        size = float(np.sqrt(np.mean(np.square(values, dtype=np.float64))))
        gain = size * math.sqrt(values[0].size)
        if values.min() == values.max():
            if "lora_" not in name:  # An adapter starts at zero, so that it changes nothing.
                constant.append((name, float(values.flat[0])))
        elif kind in ("dense", "conv") and (
            gain < _SMALLEST_GAIN or (gain > _LARGEST_GAIN and size > 0.1)
        ):
            scaled.append((name, size, gain))
    if constant:
        value = "zero" if constant[0][1] == 0 else f"{constant[0][1]:g}"
        yield Finding(
            "initialisation",
            WARNING,
            f"{listing([name for name, _ in constant])} is initialised to all {value}, so its "
            "units start alike and may stay so. Unless that is on purpose, initialise it at "
            "random.",
        )
    if scaled:
        name, size, gain = scaled[0]
        yield Finding(
            "initialisation",
            WARNING,
            f"The initial scale of {listing([each[0] for each in scaled])} is too "
            f"{'large' if gain > 1 else 'small'}: with weights of about {size:.2g}, {name} "
            f"multiplies its input by {gain:.2g}. Use Xavier or Kaiming initialisation, about "
            f"{size / gain:.2g} here.",
        )


def check_weights_and_gradients(context: DiagnosisContext) -> list[Finding]:
    probe = context.probe

    def work() -> list[Finding]:
        context.loss(context.batches[0])  # Deferred weights exist from here on.
        weights = probe.weights()
        findings = list(check_initialisation(context, weights))
        trainable = [name for name, each in probe.model.parameters().items() if each.is_trainable]
        # A weight that starts at zero blocks the gradient for the first step only.
        zeros = [name for name in trainable if name in weights and not weights[name].any()]
        probe.load({n: np.random.normal(0, 0.01, weights[n].shape) for n in zeros})
        reached, moved = set[str](), set[str]()
        for batch in context.batches[:_NUM_BATCHES]:
            gradients = probe.inspector.gradients(context.loss(batch))[0]
            reached.update(gradients)
            # A bias before a normalisation has no effect, and that is no fault.
            moved.update(
                n for n, g in gradients.items() if len(g.shape) < 2 or tree_to_numpy(g).any()
            )
        return findings + list(_without_gradient(trainable, reached, moved))

    return context.run_in_train_mode(work)


def _without_gradient(
    trainable: list[str], reached: set[str], moved: set[str]
) -> Iterator[Finding]:
    if not reached:
        message = "No parameter gets a gradient. Look for detach(), NumPy or a frozen model."
        yield Finding("no_gradient", ERROR, message)
    elif names := [name for name in trainable if name not in reached]:
        yield Finding(
            "no_gradient",
            WARNING,
            f"{listing(names)} gets no gradient: the loss does not depend on it. Look for a layer "
            "that is never called or a detach(), or freeze it.",
        )
    if names := [name for name in trainable if name in reached - moved]:
        yield Finding(
            "no_gradient",
            WARNING,
            f"{listing(names)} gets no gradient: it is exactly zero. Look for a dead ReLU, or for "
            "round, sign, argmax or a stopped gradient after it.",
        )
