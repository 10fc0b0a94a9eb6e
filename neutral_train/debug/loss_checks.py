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
from neutral_train.debug.check_inputs import CheckInputs
from neutral_train.debug.finding import ERROR, WARNING, Finding
from neutral_train.debug.model_probe import on_host
from neutral_train.engine.objective import TOTAL_LOSS, call_model, split_batch
from neutral_train.utils.nested import leaves, map_leaves

LOGITS, LOG_PROBABILITIES, PROBABILITIES = "logits", "log-probabilities", "probabilities"
BINARY_LOGITS, BINARY_PROBABILITIES = "logits for a sigmoid", "probabilities from a sigmoid"
_LONGEST_PROBE = 200.0  # exp(-200) is 0 in float32.


@dataclass
class _Case:
    """One call of a loss."""

    function: Callable[..., Any]  # From NumPy outputs and targets to the framework's loss.
    native: Any
    outputs: NDArray[Any]
    targets: list[Any]
    all_labels: list[Any]  # The first target of every batch.

    def __call__(self, outputs: NDArray[Any], labels: Any = None) -> float:
        targets = self.targets if labels is None else [labels, *self.targets[1:]]
        return float(np.mean(on_host(self.function(outputs.astype(self.outputs.dtype), targets))))


def check_loss(patient: CheckInputs) -> list[Finding]:
    def work() -> list[Finding]:
        cases = _inner_cases(patient) if patient.loss_fn is None else _outer_case(patient)
        return [
            finding
            for number, case in enumerate(cases)
            if isinstance(case.outputs, np.ndarray) and case.outputs.dtype.kind == "f"
            for finding in _check(patient, case, number)
        ]

    return list(dict.fromkeys(patient.in_training(work)))


def _outer_case(patient: CheckInputs) -> list[_Case]:
    look = patient.look
    inputs, targets = split_batch(patient.batches[0])
    outputs = on_host(call_model(look.model, look.place(inputs), patient.unpack))
    objective = look.objective(patient.loss_fn)

    def function(place: Any, values: Any, targets: Any) -> Any:
        changed = map_leaves(lambda leaf: values if leaf is place else leaf, outputs)
        return objective.losses_of(look.place(changed), look.place(targets))[TOTAL_LOSS]

    labels = [batch[1] for batch in patient.batches] if targets else []
    return [
        _Case(partial(function, leaf), patient.loss_fn, leaf, list(targets), labels)
        for leaf in leaves(outputs)
    ]


def _inner_cases(patient: CheckInputs) -> list[_Case]:
    """A model that returns its loss may compute it in a layer."""
    look, cases = patient.look, []

    class Found(Exception):
        """Ends the pass before a loss can refuse its labels."""

    def around(path: str, forward: Any, args: Any, kwargs: Any) -> Any:
        if look.describe(path).kind != "loss" or len(args) < 2:
            return forward(*args, **kwargs)
        outputs, *targets = on_host(args)

        def function(outputs: Any, targets: Any) -> Any:
            return forward(*look.place([outputs, *targets]), **kwargs)

        cases.append(_Case(function, look.layers[path], outputs, targets, targets[:1]))
        raise Found

    with suppress(Found), look.inspector.intercepting(around):
        patient.loss(patient.batches[0])
    return cases


def _check(patient: CheckInputs, case: _Case, number: int) -> Iterator[Finding]:
    outputs, labels = case.outputs, next(iter(case.targets), None)
    if not (isinstance(labels, np.ndarray) and outputs.size and np.isfinite(outputs).all()):
        return
    is_last = outputs.ndim > 2 and labels.shape == outputs.shape[:-1]
    is_last = is_last and labels.shape != (len(outputs), *outputs.shape[2:])
    num_classes = outputs.shape[-1 if is_last else 1] if outputs.ndim > 1 else 1
    has_classes = num_classes > 1
    are_indices = has_classes and labels.size * num_classes == outputs.size and _are_whole(labels)
    safe_labels = np.zeros_like(labels) if are_indices else labels
    try:
        wanted = _what_it_wants(case, safe_labels, has_classes)
    except Exception:  # It is no loss of the usual kinds.
        return
    if wanted is None:
        return
    if are_indices:
        yield from _check_labels(patient, case, num_classes)
    given = _what_they_are(outputs, has_classes)
    if finding := _mismatch(given, wanted):
        yield finding
    elif wanted == BINARY_LOGITS and given != LOGITS and _stay_within_0_and_1(patient, number):
        yield Finding(
            "double_sigmoid",
            ERROR,
            "The model's outputs have been through a sigmoid, and the loss applies it again. Take "
            "the last sigmoid out of the model.",
        )
    elif not math.isfinite(_when_sure_and_wrong(case, wanted, safe_labels)):
        yield Finding(
            "log_zero",
            WARNING,
            "The loss takes log(0) once the model is sure and wrong. Give logits to a built-in "
            "loss, use log_softmax in place of log(softmax), or clamp before the log.",
        )


def _are_whole(labels: NDArray[Any]) -> bool:
    return labels.dtype.kind in "iu" or bool(labels.dtype.kind == "f" and (labels % 1 == 0).all())


def _what_it_wants(case: _Case, labels: NDArray[Any], has_classes: bool) -> str | None:
    def near(first: float, second: float) -> bool:
        return math.isclose(first, second, rel_tol=2e-3, abs_tol=1e-6)

    # Between 0 and 1, which every kind of loss accepts.
    probe = np.random.RandomState(0).uniform(0.1, 0.2, case.outputs.shape)
    if labels.size == probe.size:

        def binary(value: float, label: int) -> float:
            return case(np.full_like(probe, value), np.full_like(labels, label))

        if (
            near(binary(0.2, 1) * math.log(0.5), binary(0.5, 1) * math.log(0.2))
            and binary(0.5, 1) > 0
        ):
            return BINARY_PROBABILITIES if binary(0.5, 0) > 0 else PROBABILITIES
        if binary(0.5, 0) > 0 and near(
            binary(0.2, 0) * np.logaddexp(0, 0.5), binary(0.5, 0) * np.logaddexp(0, 0.2)
        ):
            return BINARY_LOGITS
    if not has_classes:
        return None
    plain, shifted, shifted_twice = (case(probe + shift, labels) for shift in (0, 0.3, 0.6))
    if near(plain, shifted) and near(plain, shifted_twice):
        return None if near(plain, case(probe * 40, labels)) else LOGITS
    if plain < 0 and near(plain - shifted, shifted - shifted_twice):
        return LOG_PROBABILITIES
    doubled, quadrupled = case(probe * 2, labels), case(probe * 4, labels)
    return (
        PROBABILITIES if plain > doubled and near(plain - doubled, doubled - quadrupled) else None
    )


def _what_they_are(outputs: NDArray[Any], has_classes: bool) -> str:
    are_shares = outputs.min() >= 0 and outputs.max() <= 1
    for axis in (1, -1) if has_classes else ():
        if are_shares and np.allclose(outputs.sum(axis), 1, atol=1e-3):
            return PROBABILITIES
        if outputs.max() <= 0 and np.allclose(np.exp(outputs).sum(axis), 1, atol=1e-3):
            return LOG_PROBABILITIES
    return BINARY_PROBABILITIES if are_shares else LOGITS


def _mismatch(given: str, wanted: str) -> Finding | None:
    if given == PROBABILITIES and wanted == LOGITS:
        return Finding(
            "double_softmax",
            ERROR,
            "The model's outputs are probabilities, and the loss applies softmax again. Softmax "
            "twice flattens the gradients: take the last softmax out of the model.",
        )
    if wanted == LOG_PROBABILITIES and given != wanted:
        given = PROBABILITIES if given == PROBABILITIES else LOGITS
        return Finding(
            "log_probabilities",
            ERROR,
            f"The loss expects log-probabilities, but the model gives {given}. End the model "
            "with log_softmax, or give logits to loss_fn='cross_entropy'.",
        )
    if wanted in (PROBABILITIES, BINARY_PROBABILITIES) and given in (LOGITS, LOG_PROBABILITIES):
        return Finding(
            "probabilities",
            ERROR,
            f"The loss takes the log of probabilities, but the model gives {given}. Give logits "
            "to loss_fn='cross_entropy' or 'bce_with_logits'.",
        )
    return None


def _stay_within_0_and_1(patient: CheckInputs, number: int) -> bool:
    """Small logits lie there by chance. They leave it when the weights grow or change sign."""

    def work() -> bool:
        look = patient.look
        find = _inner_cases if patient.loss_fn is None else _outer_case
        find(patient)  # Deferred weights exist from here on.
        parameters = look.model.parameters()
        weights = {n: w for n, w in look.weights().items() if n in parameters}
        seen = []
        for _ in range(8):
            look.load({n: np.random.standard_normal(w.shape) for n, w in weights.items()})
            seen.append(find(patient)[number].outputs)
        return not any(((outputs < 0) | (outputs > 1)).any() for outputs in seen)

    return patient.in_training(work)


def _when_sure_and_wrong(case: _Case, wanted: str, labels: NDArray[Any]) -> float:
    if wanted == LOG_PROBABILITIES:
        return 0.0
    pattern = np.random.RandomState(0).rand(*case.outputs.shape) > 0.5
    are_shares = wanted in (PROBABILITIES, BINARY_PROBABILITIES)
    probes = (
        each if are_shares else (2 * each - 1) * _LONGEST_PROBE for each in (pattern, ~pattern)
    )
    return sum(case(probe, labels) for probe in probes)


def _check_labels(patient: CheckInputs, case: _Case, num_classes: int) -> Iterator[Finding]:
    ignored = (
        IGNORED_LABEL
        if isinstance(case.native, str)
        else getattr(case.native, "ignore_index", None)
    )
    labels = np.unique(np.concatenate([np.ravel(each) for each in case.all_labels]))
    wrong = [n for n in labels.tolist() if not 0 <= n < num_classes and n != ignored]
    # A bad index would end a GPU's work, so there a function that masks it cannot be found out.
    can_probe = patient.look.model.device == patient.look.arrays.resolve_device("cpu")
    wrong = [n for n in wrong if not (_is_ignored(case, n) if can_probe else n == IGNORED_LABEL)]
    if wrong:
        yield Finding(
            "label_range",
            ERROR if can_probe or ignored is not None else WARNING,
            f"The label {wrong[-1]:g} is out of range: the model has {num_classes} outputs, so "
            f"labels run from 0 to {num_classes - 1}. PyTorch fails on it, and MXNet silently "
            "clamps it. Number the classes from 0, or widen the last layer.",
        )


def _is_ignored(case: _Case, label: float) -> bool:
    """A function may mask a label on purpose. Then that sample's outputs do not matter."""
    labels = np.zeros_like(case.targets[0])
    labels[0] = label
    changed = case.outputs.copy()
    changed[0] += np.random.RandomState(0).rand(*changed[0].shape) * 5
    try:
        first, second = case(case.outputs, labels), case(changed, labels)
    except Exception:
        return False
    return first == second or math.isnan(first)
