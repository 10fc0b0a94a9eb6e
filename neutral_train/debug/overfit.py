"""A model that cannot learn a few samples by heart will not learn the rest."""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from neutral_train import optim
from neutral_train.debug.check_inputs import CheckInputs
from neutral_train.debug.finding import WARNING, Finding
from neutral_train.debug.model_probe import arrays_in, on_host
from neutral_train.engine.batch_weight import count_samples
from neutral_train.utils.nested import map_leaves

# Samples, Adam's rate, and the share of the loss that must go. A small model can fit only few
# samples, and on few a bias alone does much, so fewer samples have the higher bar.
_ATTEMPTS = ((16, 1e-2, 0.5), (16, 1e-3, 0.5), (4, 1e-1, 0.9))


def check_overfitting(patient: CheckInputs, steps: int) -> Iterator[Finding]:
    results = []
    for count, rate, share in _ATTEMPTS:
        batch = _first_samples(patient, count)
        first, lowest, is_fitted = _fit(patient, batch, rate, share, steps)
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


def _first_samples(patient: CheckInputs, count: int) -> Any:
    whole = patient.batches[0]
    length = count_samples(whole)

    def cut(leaf: Any) -> Any:
        return (
            leaf[:count] if isinstance(leaf, np.ndarray) and leaf.shape[:1] == (length,) else leaf
        )

    part = map_leaves(cut, whole)
    try:
        patient.in_training(lambda: on_host(patient.loss(part)))
    except Exception:  # Its first axis is not the samples'.
        return whole
    return part


def _fit(
    patient: CheckInputs, batch: Any, rate: float, share: float, steps: int
) -> tuple[float, float, bool]:
    look = patient.look

    def work() -> tuple[float, float, bool]:
        first_slope = _slope(patient, batch)  # Deferred weights exist from here on.
        loss = patient.loss(batch)
        optimizer = look.backend.optimizer(optim.Adam(rate), look.model)
        optimizer.zero_gradients()
        first = lowest = float(on_host(loss).item())
        for _ in range(steps):
            optimizer.backward(loss, 1.0)
            with look.arrays.no_gradients():
                optimizer.step()
                optimizer.zero_gradients()
            value = float(on_host(loss := patient.loss(batch)).item())
            lowest = min(lowest, value)
            if not math.isfinite(value) or first - lowest >= share * abs(first):
                break
        # Soft labels leave a loss that no model can remove, and there its slope is zero.
        is_fitted = first - lowest >= share * abs(first) or _slope(patient, batch) < first_slope / 5
        return first, lowest, is_fitted

    return patient.in_training(work)


def _slope(patient: CheckInputs, batch: Any) -> float:
    """Return the size of the loss's gradient in the model's outputs."""
    look = patient.look
    taps: list[Any] = []

    def around(path: str, forward: Any, args: Any, kwargs: Any) -> Any:
        if look.describe(path).kind == "loss":
            if not args:
                return forward(**look.tapped(kwargs, taps.append))
            return forward(look.tapped(args[0], taps.append), *args[1:], **kwargs)
        output = forward(*args, **kwargs)
        return output if path or patient.loss_fn is None else look.tapped(output, taps.append)

    with look.inspector.intercepting(around):
        gradients = arrays_in(look.inspector.gradients(patient.loss(batch), taps)[1])
    return math.hypot(*(np.linalg.norm(each) for each in gradients))
