"""Whether the loss gets what it expects.

A loss is known by how it behaves on made-up outputs, so this works for any function.
"""

import math
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from neutral_train.backend.loss_shapes import IGNORED_LABEL
from neutral_train.debug.diagnosis_context import DiagnosisContext
from neutral_train.debug.finding import ERROR, WARNING, Finding
from neutral_train.debug.model_probe import tree_to_numpy
from neutral_train.engine.model_call import ModelCall
from neutral_train.engine.objective import TOTAL_LOSS, split_batch
from neutral_train.utils.nested import leaves, map_leaves

LOGITS, LOG_PROBABILITIES, PROBABILITIES = "logits", "log-probabilities", "probabilities"
BINARY_LOGITS, BINARY_PROBABILITIES = "logits for a sigmoid", "probabilities from a sigmoid"
_LARGE_LOGIT = 200.0  # exp(-200) is 0 in float32.


@dataclass
class _LossCall:
    """One call of a loss."""

    function: Callable[..., Any]  # From NumPy outputs and targets to the framework's loss.
    native: Any
    outputs: NDArray[Any]
    targets: list[Any]
    all_labels: list[Any]  # The first target of every batch.

    def __call__(self, outputs: NDArray[Any], labels: Any = None) -> float:
        targets = self.targets if labels is None else [labels, *self.targets[1:]]
        return float(
            np.mean(tree_to_numpy(self.function(outputs.astype(self.outputs.dtype), targets)))
        )


def check_loss(context: DiagnosisContext) -> list[Finding]:
    def work() -> list[Finding]:
        return [
            finding
            for number, call in enumerate(_loss_calls(context))
            if isinstance(call.outputs, np.ndarray) and call.outputs.dtype.kind == "f"
            for finding in _check(context, call, number)
        ]

    return list(dict.fromkeys(context.run_in_train_mode(work)))


def _loss_calls(context: DiagnosisContext) -> list[_LossCall]:
    """Return one for each output of the model, on the first batch."""
    if context.loss_fn is None:
        return _calls_of_loss_layer(context)
    probe = context.probe
    inputs, targets = split_batch(context.batches[0])
    outputs = tree_to_numpy(ModelCall(probe.model, context.unpack)(probe.place(inputs)))
    objective = probe.objective(context.loss_fn)

    def function(place: Any, values: Any, targets: Any) -> Any:
        changed = map_leaves(lambda leaf: values if leaf is place else leaf, outputs)
        return objective.losses_of(probe.place(changed), probe.place(targets))[TOTAL_LOSS]

    labels = [batch[1] for batch in context.batches] if targets else []
    return [
        _LossCall(partial(function, leaf), context.loss_fn, leaf, list(targets), labels)
        for leaf in leaves(outputs)
    ]


def _calls_of_loss_layer(context: DiagnosisContext) -> list[_LossCall]:
    """A model that returns its loss may compute it in a layer."""
    probe, calls = context.probe, []

    class LossReached(Exception):
        """Ends the pass before a loss can refuse its labels."""

    def around(path: str, forward: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        if probe.describe(path).kind != "loss" or len(args) < 2:
            return forward(*args, **kwargs)
        outputs, *targets = tree_to_numpy(args)

        def function(outputs: Any, targets: Any) -> Any:
            return forward(*probe.place([outputs, *targets]), **kwargs)

        calls.append(_LossCall(function, probe.layers[path], outputs, targets, targets[:1]))
        raise LossReached

    with suppress(LossReached), probe.inspector.intercepting(around):
        context.loss(context.batches[0])
    return calls


def _check(context: DiagnosisContext, call: _LossCall, number: int) -> Iterator[Finding]:
    outputs, labels = call.outputs, next(iter(call.targets), None)
    if not (isinstance(labels, np.ndarray) and outputs.size and np.isfinite(outputs).all()):
        return
    if _broadcasts(call, labels):
        yield Finding(
            "broadcast",
            ERROR,
            f"The outputs have the shape {outputs.shape} and the targets {labels.shape}, so the "
            "loss compares every output with every target. Give both the same shape.",
        )
        return
    is_last = outputs.ndim > 2 and labels.shape == outputs.shape[:-1]
    is_last = is_last and labels.shape != (len(outputs), *outputs.shape[2:])
    num_classes = outputs.shape[-1 if is_last else 1] if outputs.ndim > 1 else 1
    has_classes = num_classes > 1
    are_indices = has_classes and labels.size * num_classes == outputs.size and _are_whole(labels)
    safe_labels = np.zeros_like(labels) if are_indices else labels
    try:
        expected = _expected_kind(call, safe_labels, has_classes)
    except Exception:  # It is no loss of the usual kinds.
        return
    if expected is None:
        return
    if are_indices:
        yield from _check_labels(context, call, num_classes)
    actual = _output_kind(outputs, has_classes)
    if finding := _mismatch(actual, expected):
        yield finding
    elif expected == BINARY_LOGITS and actual != LOGITS and _stay_within_0_and_1(context, number):
        yield Finding(
            "double_sigmoid",
            ERROR,
            "The model's outputs have been through a sigmoid, and the loss applies it again. Take "
            "the last sigmoid out of the model.",
        )
    elif not math.isfinite(_loss_when_confidently_wrong(call, expected, safe_labels)):
        yield Finding(
            "log_zero",
            WARNING,
            "The loss takes log(0) once the model is sure and wrong. Give logits to a built-in "
            "loss, use log_softmax in place of log(softmax), or clamp before the log.",
        )


def _broadcasts(call: _LossCall, labels: NDArray[Any]) -> bool:
    """Then the loss depends on the outputs, but not on which sample has which."""
    if labels.size != call.outputs.size or labels.shape == call.outputs.shape:
        return False
    # Targets too: an L1 loss ignores the order of outputs that all lie below the real ones.
    rising = np.linspace(0.1, 0.9, labels.size).reshape(call.outputs.shape)
    trials, targets = (rising, 1 - rising, rising / 2), rising.reshape(labels.shape)
    try:
        first, reverse, other = (call(trial, targets) for trial in trials)
    except Exception:  # It is no loss of the usual kinds.
        return False
    return abs(first - reverse) < 1e-3 * abs(first - other)


def _are_whole(labels: NDArray[Any]) -> bool:
    return labels.dtype.kind in "iu" or bool(labels.dtype.kind == "f" and (labels % 1 == 0).all())


def _expected_kind(call: _LossCall, labels: NDArray[Any], has_classes: bool) -> str | None:
    def near(first: float, second: float) -> bool:
        return math.isclose(first, second, rel_tol=2e-3, abs_tol=1e-6)

    # Between 0 and 1, which every kind of loss accepts.
    trial = np.random.RandomState(0).uniform(0.1, 0.2, call.outputs.shape)
    if labels.size == trial.size:

        def binary(value: float, label: int) -> float:
            return call(np.full_like(trial, value), np.full_like(labels, label))

        takes_log = near(binary(0.2, 1) * math.log(0.5), binary(0.5, 1) * math.log(0.2))
        if takes_log and binary(0.5, 1) > 0:
            return BINARY_PROBABILITIES if binary(0.5, 0) > 0 else PROBABILITIES
        if binary(0.5, 0) > 0 and near(
            binary(0.2, 0) * np.logaddexp(0, 0.5), binary(0.5, 0) * np.logaddexp(0, 0.2)
        ):
            return BINARY_LOGITS
    if not has_classes:
        return None
    plain, shifted, shifted_twice = (call(trial + shift, labels) for shift in (0, 0.3, 0.6))
    if near(plain, shifted) and near(plain, shifted_twice):
        return None if near(plain, call(trial * 40, labels)) else LOGITS
    if plain < 0 and near(plain - shifted, shifted - shifted_twice):
        return LOG_PROBABILITIES
    doubled, quadrupled = call(trial * 2, labels), call(trial * 4, labels)
    takes_log = plain > doubled and near(plain - doubled, doubled - quadrupled)
    return PROBABILITIES if takes_log else None


def _output_kind(outputs: NDArray[Any], has_classes: bool) -> str:
    in_unit_range = outputs.min() >= 0 and outputs.max() <= 1
    for axis in (1, -1) if has_classes else ():
        if in_unit_range and np.allclose(outputs.sum(axis), 1, atol=1e-3):
            return PROBABILITIES
        if outputs.max() <= 0 and np.allclose(np.exp(outputs).sum(axis), 1, atol=1e-3):
            return LOG_PROBABILITIES
    return BINARY_PROBABILITIES if in_unit_range else LOGITS


def _mismatch(actual: str, expected: str) -> Finding | None:
    if actual == PROBABILITIES and expected == LOGITS:
        return Finding(
            "double_softmax",
            ERROR,
            "The model's outputs are probabilities, and the loss applies softmax again. Softmax "
            "twice flattens the gradients: take the last softmax out of the model.",
        )
    if expected == LOG_PROBABILITIES and actual != expected:
        actual = PROBABILITIES if actual == PROBABILITIES else LOGITS
        return Finding(
            "log_probabilities",
            ERROR,
            f"The loss expects log-probabilities, but the model gives {actual}. End the model "
            "with log_softmax, or give logits to loss_fn='cross_entropy'.",
        )
    if expected in (PROBABILITIES, BINARY_PROBABILITIES) and actual in (LOGITS, LOG_PROBABILITIES):
        return Finding(
            "probabilities",
            ERROR,
            f"The loss takes the log of probabilities, but the model gives {actual}. Give logits "
            "to loss_fn='cross_entropy' or 'bce_with_logits'.",
        )
    return None


def _stay_within_0_and_1(context: DiagnosisContext, number: int) -> bool:
    """Small logits lie there by chance. They leave it when the weights grow or change sign."""

    def work() -> bool:
        probe = context.probe
        _loss_calls(context)  # Deferred weights exist from here on.
        parameters = probe.model.parameters()
        weights = {n: w for n, w in probe.weights().items() if n in parameters}
        seen = []
        for _ in range(8):
            probe.load({n: np.random.standard_normal(w.shape) for n, w in weights.items()})
            seen.append(_loss_calls(context)[number].outputs)
        return not any(((outputs < 0) | (outputs > 1)).any() for outputs in seen)

    return context.run_in_train_mode(work)


def _loss_when_confidently_wrong(call: _LossCall, expected: str, labels: NDArray[Any]) -> float:
    if expected == LOG_PROBABILITIES:
        return 0.0
    pattern = np.random.RandomState(0).rand(*call.outputs.shape) > 0.5
    in_unit_range = expected in (PROBABILITIES, BINARY_PROBABILITIES)
    trials = (
        each if in_unit_range else (2 * each - 1) * _LARGE_LOGIT for each in (pattern, ~pattern)
    )
    return sum(call(trial, labels) for trial in trials)


def _check_labels(
    context: DiagnosisContext, call: _LossCall, num_classes: int
) -> Iterator[Finding]:
    is_named = isinstance(call.native, str)
    ignored = IGNORED_LABEL if is_named else getattr(call.native, "ignore_index", None)
    labels = np.unique(np.concatenate([np.ravel(each) for each in call.all_labels]))
    wrong = [n for n in labels.tolist() if not 0 <= n < num_classes and n != ignored]
    # A bad index would end a GPU's work, so there a function that masks it cannot be found out.
    can_try = context.probe.model.device == context.probe.arrays.resolve_device("cpu")
    wrong = [n for n in wrong if not (_is_ignored(call, n) if can_try else n == IGNORED_LABEL)]
    if wrong:
        yield Finding(
            "label_range",
            ERROR if can_try or ignored is not None else WARNING,
            f"The label {wrong[-1]:g} is out of range: the model has {num_classes} outputs, so "
            f"labels run from 0 to {num_classes - 1}. PyTorch fails on it, and MXNet silently "
            "clamps it. Number the classes from 0, or widen the last layer.",
        )


def _is_ignored(call: _LossCall, label: float) -> bool:
    """A function may mask a label on purpose. Then that sample's outputs do not matter."""
    labels = np.zeros_like(call.targets[0])
    labels[0] = label
    changed = call.outputs.copy()
    changed[0] += np.random.RandomState(0).rand(*changed[0].shape) * 5
    try:
        first, second = call(call.outputs, labels), call(changed, labels)
    except Exception:
        return False
    return first == second or math.isnan(first)
