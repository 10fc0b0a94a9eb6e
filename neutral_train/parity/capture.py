"""Runs the reference model, and collects what a comparison needs of it."""

from contextlib import suppress
from typing import Any

import numpy as np

from neutral_train.backend.weight_names import BATCH_COUNTER
from neutral_train.errors import UsageError
from neutral_train.parity import training_run
from neutral_train.parity.compiled import compiled_divergence
from neutral_train.parity.layers import STATISTICS, WeightedLayer, layers_by_entry
from neutral_train.parity.measure import error, min_scale, worst_error
from neutral_train.parity.reference import ForwardPass, Reference, TrainingRecord, Weights
from neutral_train.parity.runner import ModelRunner, has_fractions
from neutral_train.utils.nested import leaves
from neutral_train.utils.text import cause_line

_ROUNDED_SETTINGS = 1e-7  # MXNet's are in float32, and large values or updates may magnify that.
_MAX_NOISE_FLOOR = 1e-2  # No rounding moves a healthy output this far.
_UNREPEATABLE = "does not repeat itself"


def capture_reference(runner: ModelRunner, targets: list[Any], steps: int | None) -> Reference:
    """With `steps` None, only what pairing needs."""
    return runner.run_prepared(lambda: _capture(runner, targets, steps))


def _capture(runner: ModelRunner, targets: list[Any], steps: int | None) -> Reference:
    if runner.failure is not None:
        said = cause_line(runner.failure)
        message = f"The first model fails on the example: {said} nt.debug.summary may tell where."
        raise UsageError(message) from runner.failure
    dtype = "float64" if runner.native_float_type == "float64" else "float32"
    # A shared layer's second path is left out: loading it would undo a change to the first.
    held = layers_by_entry(runner.layers)
    weights = {
        n: w for n, w in runner.probe.weights().items() if n in held or n.endswith(BATCH_COUNTER)
    }
    weights |= {name: w.astype(dtype) for name, w in weights.items() if w.dtype.kind == "f"}
    random_weights = _randomised(runner.layers, weights)
    reference = Reference(
        runner.title, runner.float_type, runner.example, runner.layers, weights, random_weights
    )
    for mode in runner.modes:
        if reason := _trace(runner, forward_pass := ForwardPass(mode, True), random_weights):
            reference.notes.append(f"{mode} mode was left out: the first model {reason} in it.")
            if reason == _UNREPEATABLE and runner.draws(mode, random_weights):
                reference.modes_with_draws.append(mode)
        else:
            reference.passes.append(forward_pass)
    if not reference.passes:
        raise UsageError(f"Nothing can be compared: {' '.join(dict.fromkeys(reference.notes))}")
    if steps is None:
        return reference
    passes = reference.random_passes
    own, large = ForwardPass(passes[0].mode, False), ForwardPass(passes[0].mode, True, scale=32.0)
    if not _trace(runner, own, weights):
        reference.passes.insert(0, own)
    if any(map(has_fractions, leaves(runner.example))):
        with suppress(Exception):  # Large values reach limits such as ReLU6's, if it takes them.
            if not _trace(runner, large, random_weights):
                reference.passes.append(large)
    reference.is_compiled = bool(runner.probe.inspector.compiled_paths())
    reference.compiled_divergence = compiled_divergence(runner, random_weights, passes, "a")
    if passes[-1].mode == "train":
        reference.training = _train(runner, random_weights, passes[-1], targets, steps)
    return reference


def _trace(runner: ModelRunner, forward_pass: ForwardPass, weights: Weights) -> str | None:
    """Trace a pass and measure its noise floor. Return why it is of no use, if so."""
    probe = runner.probe
    probe.load(weights)
    probe.seed(0)
    runner.trace(forward_pass)
    if not forward_pass.outputs:
        raise UsageError("The first model returns no array, so there is nothing to compare.")
    probe.load(_perturbed(runner, weights, None if forward_pass.scale == 1 else _ROUNDED_SETTINGS))
    probe.seed(1)  # So that any other randomness shows as noise.
    again = runner.trace(forward_pass.empty_copy())
    forward_pass.noise_floor = worst_error(forward_pass.outputs, again.outputs)
    for call, other in zip(forward_pass.calls, again.calls, strict=False):
        call.noise_floor = error(call.output, other.output)
    if not all(np.isfinite(each).any() or not each.size for each in forward_pass.outputs):
        return "gives NaN"
    return _UNREPEATABLE if forward_pass.noise_floor > _MAX_NOISE_FLOOR else None


def _randomised(layers: list[WeightedLayer], weights: Weights) -> Weights:
    """Fresh weights hide mistakes: every BatchNorm starts alike, and many a bias at zero."""
    generator, changed = np.random.RandomState(0), dict(weights)
    for layer in layers:
        for role, entry in layer.entries.items():
            values = weights[entry.name]
            is_free = entry.is_parameter and role not in layer.settings.get("fixed", ())
            if entry.tied_to != entry.name:
                changed[entry.name] = changed[entry.tied_to]
            elif values.dtype.kind == "f" and values.size and (is_free or role in STATISTICS):
                noise = generator.standard_normal(values.shape)
                if layer.kind == "group_norm":  # Gluon's cannot hold more than a value a group.
                    size = values.size // layer.settings["groups"]
                    values, noise = (np.repeat(each[::size], size) for each in (values, noise))
                if role == "running_var":
                    moved = values * np.exp(0.3 * noise)
                elif values.ndim > 1:
                    moved = values + noise * 0.5 * max(values.std(), values[0].size ** -0.5)
                else:
                    moved = values + 0.2 * noise
                changed[entry.name] = np.asarray(moved, values.dtype)
    return changed


def _perturbed(runner: ModelRunner, weights: Weights, by: float | None = None) -> Weights:
    by = by or float(np.finfo(runner.float_type).eps)
    generator, perturbed = np.random.RandomState(1), dict(weights)
    for entry in (entry for layer in runner.layers for entry in layer.entries.values()):
        if entry.is_parameter and weights[entry.name].dtype.kind == "f":
            factors = 1 + by * generator.choice([-1.0, 1.0], entry.shape)
            perturbed[entry.name] = np.asarray(weights[entry.name] * factors)
    return perturbed


def _train(
    runner: ModelRunner, start: Weights, forward_pass: ForwardPass, targets: list[Any], steps: int
) -> TrainingRecord | None:
    probe = runner.probe
    name = runner.loss_fn if isinstance(runner.loss_fn, str) else training_run.OWN_LOSS
    if runner.loss_fn is None:
        generator, name = np.random.RandomState(2), training_run.PROJECTION
        # Indices are floats in one framework and integers in the other, so they count for nothing.
        targets = [
            np.array(generator.standard_normal(each.shape) * has_fractions(each), "float32")
            for each in forward_pass.outputs
        ]
        if not any(each.any() for each in targets):
            return None
    results = []
    for weights in (start, _perturbed(runner, start)):
        probe.load(weights)
        results.append(training_run.loss_and_gradients(runner, targets))
    (loss, gradients), (_, again) = results
    training = TrainingRecord(name, targets, loss, gradients, _noise_floors(gradients, again))
    if steps and any(each.any() for each in gradients.values()):
        training_run.freeze_group_norms(runner)
        training.lr = training_run.lr_for(start, gradients)
        count, runs = steps if runner.float_type == "float64" else 1, []
        for weights in (start, _perturbed(runner, start, _ROUNDED_SETTINGS)):
            probe.load(weights)
            runs.append(training_run.run_updates(runner, targets, training.lr, count))
        (training.losses, training.changes), (losses, changes) = runs
        training.loss_floor = error(np.array(training.losses), np.array(losses))
        training.change_floors = _noise_floors(training.changes, changes)
    return training


def _noise_floors(first: Weights, second: Weights) -> dict[str, float]:
    scale = min_scale(first)
    return {name: error(values, second[name], scale) for name, values in first.items()}
