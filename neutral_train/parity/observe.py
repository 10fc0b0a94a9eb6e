"""Collects the evidence of the first model."""

from contextlib import suppress
from typing import Any

import numpy as np

from neutral_train.errors import UsageError
from neutral_train.parity import training_run
from neutral_train.parity.compiled import compiled_divergence
from neutral_train.parity.evidence import Evidence, Pass, Training, Weights
from neutral_train.parity.measure import error, least_scale, worst_error
from neutral_train.parity.subject import Subject, has_fractions
from neutral_train.parity.units import STATISTICS, Unit
from neutral_train.utils.nested import leaves
from neutral_train.utils.text import cause_line

_ROUNDED_SETTINGS = 1e-7  # MXNet's are in float32, and large values or updates may magnify that.
_RANDOM_FLOOR = 1e-2  # No rounding moves a healthy output this far.


def observe(subject: Subject, targets: list[Any], steps: int | None) -> Evidence:
    """With `steps` None, only what pairing needs."""
    return subject.examine(lambda: _observe(subject, targets, steps))


def _observe(subject: Subject, targets: list[Any], steps: int | None) -> Evidence:
    if subject.failure is not None:
        said = cause_line(subject.failure)
        message = f"The first model fails on the example: {said} nt.debug.summary may tell where."
        raise UsageError(message) from subject.failure
    look = subject.look
    narrow = "float64" if subject.own_type == "float64" else "float32"
    weights = {n: w.astype(narrow) if w.dtype.kind == "f" else w for n, w in look.weights().items()}
    randomised = _randomised(subject.units, weights)
    evidence = Evidence(
        subject.title, subject.float_type, subject.example, subject.units, weights, randomised, []
    )
    for found in [Pass(mode, True) for mode in subject.modes]:
        if reason := _fill(subject, found, randomised):
            evidence.notes.append(
                f"{found.mode} mode was left out: the first model {reason} in it."
            )
        else:
            evidence.passes.append(found)
    if not evidence.passes:
        raise UsageError(f"Nothing can be compared: {' '.join(dict.fromkeys(evidence.notes))}")
    if steps is None:
        return evidence
    probes = evidence.probes
    if not _fill(subject, own := Pass(probes[0].mode, False), weights):
        evidence.passes.insert(0, own)
    if any(map(has_fractions, leaves(subject.example))):
        with suppress(Exception):  # Large values reach limits such as ReLU6's, if it takes them.
            if not _fill(subject, large := Pass(probes[0].mode, True, scale=32.0), randomised):
                evidence.passes.append(large)
    evidence.is_compiled = bool(look.inspector.compiled_paths())
    evidence.when_compiled = compiled_divergence(subject, randomised, probes, "a")
    if probes[-1].mode == "train":
        evidence.training = _train(subject, randomised, probes[-1], targets, steps)
    return evidence


def _fill(subject: Subject, found: Pass, weights: Weights) -> str | None:
    """Trace a pass and measure its noise floor. Return why it is of no use, if so."""
    look = subject.look
    look.load(weights)
    subject.trace(found)
    if not found.outputs:
        raise UsageError("The first model returns no array, so there is nothing to compare.")
    look.load(_nudged(subject, weights, None if found.scale == 1 else _ROUNDED_SETTINGS))
    look.seed(1)  # So that any other randomness shows as noise.
    again = subject.trace(Pass(found.mode, found.is_randomised, scale=found.scale))
    found.floor = worst_error(found.outputs, again.outputs)
    for step, other in zip(found.steps, again.steps, strict=False):
        step.floor = error(step.output, other.output)
    if not all(np.isfinite(each).any() or not each.size for each in found.outputs):
        return "gives NaN"
    return "does not repeat itself" if found.floor > _RANDOM_FLOOR else None


def _randomised(units: list[Unit], weights: Weights) -> Weights:
    """Fresh weights hide mistakes: every BatchNorm starts alike, and many a bias at zero."""
    generator, changed = np.random.RandomState(0), dict(weights)
    for unit in units:
        for role, entry in unit.entries.items():
            values = weights[entry.name]
            is_free = entry.is_parameter and role not in unit.settings.get("fixed", ())
            if entry.tied_to != entry.name:
                changed[entry.name] = changed[entry.tied_to]
            elif values.dtype.kind == "f" and values.size and (is_free or role in STATISTICS):
                noise = generator.standard_normal(values.shape)
                if unit.kind == "group_norm":  # Gluon's cannot hold more than a value a group.
                    size = values.size // unit.settings["groups"]
                    values, noise = (np.repeat(each[::size], size) for each in (values, noise))
                if role == "running_var":
                    moved = values * np.exp(0.3 * noise)
                elif values.ndim > 1:
                    moved = values + noise * 0.5 * max(values.std(), values[0].size ** -0.5)
                else:
                    moved = values + 0.2 * noise
                changed[entry.name] = np.asarray(moved, values.dtype)
    return changed


def _nudged(subject: Subject, weights: Weights, by: float | None = None) -> Weights:
    by = by or float(np.finfo(subject.float_type).eps)
    generator, nudged = np.random.RandomState(1), dict(weights)
    for entry in (entry for unit in subject.units for entry in unit.entries.values()):
        if entry.is_parameter and weights[entry.name].dtype.kind == "f":
            factors = 1 + by * generator.choice([-1.0, 1.0], entry.shape)
            nudged[entry.name] = np.asarray(weights[entry.name] * factors)
    return nudged


def _train(
    subject: Subject, start: Weights, found: Pass, targets: list[Any], steps: int
) -> Training | None:
    look = subject.look
    name = subject.loss_fn if isinstance(subject.loss_fn, str) else training_run.OWN_LOSS
    if subject.loss_fn is None:
        generator, name = np.random.RandomState(2), training_run.PROJECTION
        # Indices are floats in one framework and integers in the other, so they count for nothing.
        targets = [
            np.array(generator.standard_normal(each.shape) * has_fractions(each), "float32")
            for each in found.outputs
        ]
        if not any(each.any() for each in targets):
            return None
    results = []
    for weights in (start, _nudged(subject, start)):
        look.load(weights)
        results.append(training_run.gradients_of(subject, targets))
    (loss, gradients), (_, again) = results
    training = Training(
        name, targets, loss, gradients, _floors(gradients, again), 0.0, [], {}, 0.0, {}
    )
    if steps and any(each.any() for each in gradients.values()):
        training_run.freeze_group_norms(subject)
        training.rate = training_run.rate_for(start, gradients)
        count, runs = steps if subject.float_type == "float64" else 1, []
        for weights in (start, _nudged(subject, start, _ROUNDED_SETTINGS)):
            look.load(weights)
            runs.append(training_run.updates_of(subject, targets, training.rate, count))
        (training.losses, training.changes), (losses, changes) = runs
        training.loss_floor = error(np.array(training.losses), np.array(losses))
        training.change_floors = _floors(training.changes, changes)
    return training


def _floors(first: Weights, second: Weights) -> dict[str, float]:
    scale = least_scale(first)
    return {name: error(values, second[name], scale) for name, values in first.items()}
