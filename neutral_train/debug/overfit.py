"""A model that cannot learn a few samples by heart will not learn the rest."""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from neutral_train import optim
from neutral_train.debug.diagnosis_context import DiagnosisContext
from neutral_train.debug.finding import WARNING, Finding
from neutral_train.debug.model_probe import numpy_leaves, tree_to_numpy
from neutral_train.engine.batch_weight import count_samples
from neutral_train.utils.nested import map_leaves

# Samples, Adam's lr, and the fraction of the loss that must go. A small model can fit only few
# samples, and on few a bias alone does much, so fewer samples have the higher bar.
_ATTEMPTS = ((16, 1e-2, 0.5), (16, 1e-3, 0.5), (4, 1e-1, 0.9))


def check_overfitting(context: DiagnosisContext, steps: int) -> Iterator[Finding]:
    results = []
    for count, lr, fraction in _ATTEMPTS:
        batch = _first_samples(context, count)
        first, lowest, is_fitted = _fit(context, batch, lr, fraction, steps)
        if is_fitted:
            return
        results.append((count_samples(batch), first, lowest))
    count, first, lowest = min(results[:2], key=lambda result: result[2])
    yield Finding(
        "overfit",
        WARNING,
        f"The model cannot overfit {count} samples: {steps} steps of Adam take the loss from "
        f"{first:.3g} to only {lowest:.3g}. Check that the inputs reach the output, that the last "
        "activation can give the targets, and that the loss compares the right things.",
    )


def _first_samples(context: DiagnosisContext, count: int) -> Any:
    whole = context.batches[0]
    length = count_samples(whole)

    def cut(leaf: Any) -> Any:
        is_batched = isinstance(leaf, np.ndarray) and leaf.shape[:1] == (length,)
        return leaf[:count] if is_batched else leaf

    part = map_leaves(cut, whole)
    try:
        context.run_in_train_mode(lambda: tree_to_numpy(context.loss(part)))
    except Exception:  # Its first axis is not the samples'.
        return whole
    return part


def _fit(
    context: DiagnosisContext, batch: Any, lr: float, fraction: float, steps: int
) -> tuple[float, float, bool]:
    probe = context.probe

    def work() -> tuple[float, float, bool]:
        first_norm = _output_gradient_norm(context, batch)  # Deferred weights exist from here on.
        loss = context.loss(batch)
        optimizer = probe.backend.optimizer(optim.Adam(lr), probe.model)
        optimizer.zero_gradients()
        first = lowest = float(tree_to_numpy(loss).item())
        for _ in range(steps):
            optimizer.backward(loss, 1.0)
            with probe.arrays.no_gradients():
                optimizer.step()
                optimizer.zero_gradients()
            value = float(tree_to_numpy(loss := context.loss(batch)).item())
            lowest = min(lowest, value)
            if not math.isfinite(value) or first - lowest >= fraction * abs(first):
                break
        is_fitted = first - lowest >= fraction * abs(first)
        # Soft labels leave a loss that no model can remove, and there its gradient is zero.
        return first, lowest, is_fitted or _output_gradient_norm(context, batch) < first_norm / 5

    return context.run_in_train_mode(work)


def _output_gradient_norm(context: DiagnosisContext, batch: Any) -> float:
    """Return the norm of the loss's gradient with respect to the model's outputs."""
    probe = context.probe
    taps: list[Any] = []

    def around(path: str, forward: Any, args: Any, kwargs: Any) -> Any:
        if probe.describe(path).kind == "loss":
            if not args:
                return forward(**probe.tap_gradients(kwargs, taps.append))
            return forward(probe.tap_gradients(args[0], taps.append), *args[1:], **kwargs)
        output = forward(*args, **kwargs)
        is_final = not path and context.loss_fn is not None
        return probe.tap_gradients(output, taps.append) if is_final else output

    with probe.inspector.intercepting(around):
        gradients = numpy_leaves(probe.inspector.gradients(context.loss(batch), taps)[1])
    return math.hypot(*(np.linalg.norm(each) for each in gradients))
