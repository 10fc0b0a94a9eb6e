"""Collects the evidence of the first model."""

import math
from typing import Any

import numpy as np

from neutral_train.errors import UsageError
from neutral_train.parity import _training
from neutral_train.parity._compiled import compiled_divergence
from neutral_train.parity._evidence import Evidence, Pass, Training, Weights
from neutral_train.parity._measure import error, worst_error
from neutral_train.parity._subject import Subject
from neutral_train.parity._units import STATISTICS, Unit

_RANDOM_FLOOR = 1e-2  # No rounding moves a healthy output this far.


def observe(subject: Subject, targets: list[Any], steps: int | None) -> Evidence:
    """With `steps` None, only what pairing needs."""
    return subject.examine(lambda: _observe(subject, targets, steps))


def _observe(subject: Subject, targets: list[Any], steps: int | None) -> Evidence:
    if subject.failure is not None:
        said = str(subject.failure).strip().rpartition("\n")[2]
        message = f"The first model fails on the example: {said} nt.debug.summary may tell where."
        raise UsageError(message) from subject.failure
    look = subject.look
    narrow = "float64" if subject.own_type == "float64" else "float32"
    weights = {n: w.astype(narrow) if w.dtype.kind == "f" else w for n, w in look.weights().items()}
    randomised = _randomised(subject.units, weights)
    evidence = Evidence(
        subject.title, subject.float_type, subject.example, subject.units, weights, randomised, []
    )
    wanted = [Pass(subject.modes[0], False)] * (steps is not None) + [
        Pass(m, True) for m in subject.modes
    ]
    for found in wanted:
        start = randomised if found.is_randomised else weights
        look.load(start)
        subject.trace(found)
        look.load(_nudged(subject, start))
        look.seed(1)  # So that any other randomness shows as noise.
        again = subject.trace(Pass(found.mode, found.is_randomised))
        found.floor = worst_error(found.outputs, again.outputs)
        for step, other in zip(found.steps, again.steps, strict=False):
            step.floor = error(step.output, other.output)
        if not found.outputs:
            raise UsageError("The first model returns no array, so there is nothing to compare.")
        if not all(np.isfinite(each).any() or not each.size for each in found.outputs):
            evidence.notes.append(
                f"{found.mode} mode was left out: the first model gives NaN in it."
            )
        elif found.floor > _RANDOM_FLOOR:
            evidence.notes.append(
                f"{found.mode} mode was left out: the first model does not repeat itself in it."
            )
        else:
            evidence.passes.append(found)
    if not evidence.passes:
        raise UsageError(f"Nothing can be compared: {' '.join(dict.fromkeys(evidence.notes))}")
    if steps is not None:
        evidence.is_compiled = bool(look.inspector.compiled_paths())
        evidence.when_compiled = compiled_divergence(subject, randomised, evidence.passes, "a")
        if in_training := [
            each for each in evidence.passes if each.mode == "train" and each.is_randomised
        ]:
            evidence.training = _train(subject, randomised, in_training[0], targets, steps)
    return evidence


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
                    moved = values + noise * 0.5 * max(
                        values.std(), 1 / math.sqrt(values[0].size) * (not values.any())
                    )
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
    look, name = subject.look, subject.loss_fn if isinstance(subject.loss_fn, str) else "own"
    if subject.loss_fn is None:
        generator, name = np.random.RandomState(2), _training.PROJECTION
        targets = [
            generator.standard_normal(each.shape).astype("float32") for each in found.outputs
        ]
        if not any(each.dtype.kind == "f" for each in found.outputs):
            return None
    results = []
    for weights in (start, _nudged(subject, start)):
        look.load(weights)
        results.append(_training.gradients_of(subject, targets))
    (loss, gradients), (_, again) = results
    training = Training(
        name, targets, loss, gradients, _floors(gradients, again), 0.0, [], {}, 0.0, {}
    )
    if steps and any(each.any() for each in gradients.values()):
        _training.freeze_group_norms(subject)
        training.rate = _training.rate_for(start, gradients)
        count, runs = steps if subject.float_type == "float64" else 1, []
        # Against the rounding of MXNet's float32 settings, which a trajectory may magnify.
        for weights in (start, _nudged(subject, start, 1e-7)):
            look.load(weights)
            runs.append(_training.updates_of(subject, targets, training.rate, count))
        (training.losses, training.changes), (losses, changes) = runs
        training.loss_floor = error(np.array(training.losses), np.array(losses))
        training.change_floors = _floors(training.changes, changes)
    return training


def least_scale(arrays: Weights) -> float:
    """A bias before a BatchNorm has a gradient of pure rounding, so small arrays get this scale."""
    return 1e-3 * max((float(np.abs(each).max(initial=0)) for each in arrays.values()), default=0.0)


def _floors(first: Weights, second: Weights) -> dict[str, float]:
    scale = least_scale(first)
    return {name: error(values, second[name], scale) for name, values in first.items()}
