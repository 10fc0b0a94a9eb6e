"""Checks that a checkpoint fits a run, before anything is changed."""

from collections.abc import Mapping, Sequence
from typing import Any

from neutral_train.backend.contracts import Model, Optimizer
from neutral_train.backend.loss_shapes import squeezed
from neutral_train.utils.checks import listing
from neutral_train.weights.key_matching import shape_fits


def model_problems(model: Model, saved: Mapping[str, Any]) -> list[str]:
    shapes, deferred = model.state_shapes(), model.deferred_names()
    findings = {
        "the file lacks": [name for name in shapes if name not in saved and name not in deferred],
        "the model lacks": [name for name in saved if name not in shapes],
    }
    lacking = [f"{finding} {listing(names)}" for finding, names in findings.items() if names]
    return lacking + shape_problems(model, saved)


def shape_problems(model: Model, saved: Mapping[str, Any]) -> list[str]:
    shapes = model.state_shapes()
    wrong = [
        f"{name} ({getattr(value, 'shape', 'no array')} in the file, {shapes[name]} here)"
        for name, value in saved.items()
        if name in shapes and not shape_fits(shapes[name], value)
    ]
    return [f"shapes differ for {listing(wrong)}"] if wrong else []


def optimizer_problems(optimizers: Sequence[Optimizer], saved: Sequence[Any]) -> list[str]:
    if len(saved) != len(optimizers):
        return [f"its number of optimizers is {len(saved)}, and this run's is {len(optimizers)}"]
    return [problem for pair in zip(optimizers, saved, strict=True) for problem in _problems(*pair)]


def _problems(optimizer: Optimizer, saved: Mapping[str, Any]) -> list[str]:
    if saved["kind"] != optimizer.kind:
        return [f"it holds the state of {saved['kind']}, and this optimizer is {optimizer.kind}"]
    known = optimizer.state_names()
    lacking = [
        name for name in [*saved["parameters"], *saved.get("outside", ())] if name not in known
    ]
    hint = "(a group that the run added later must be there before it resumes)"
    if lacking:
        return [f"the optimizer lacks {listing(lacking)} {hint}"]
    outside = optimizer.state().get("outside", {}) if saved.get("outside") else {}
    wrong = [
        f"{name} ({values.shape} in the file, {tuple(outside[name].shape)} here)"
        for name, values in saved.get("outside", {}).items()
        if name in outside and squeezed(values.shape) != squeezed(outside[name].shape)
    ]
    return [f"shapes differ for {listing(wrong)}"] if wrong else []
