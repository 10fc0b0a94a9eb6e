"""Turns the `metrics` argument into metrics by name, and holds the built-in ones."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from neutral_train.backend.contracts import Backend
from neutral_train.backend.loss_shapes import IGNORED_LABEL, LOSS_NAMES, label_shape
from neutral_train.backend.values import to_numpy
from neutral_train.engine.objective import with_one_target
from neutral_train.errors import DataError, UsageError
from neutral_train.utils.checks import check_choice, type_name

Metric = Any  # A name, a function, or a framework's metric with state.


class SingleOutputs(NamedTuple):
    """The hits of a model with one output. Only the whole set shows which kind it gives."""

    as_logits: NDArray[np.bool_]
    as_probabilities: NDArray[np.bool_] | None  # None if some output is outside 0..1.


def by_name(metrics: Any) -> dict[str, Metric]:
    if isinstance(metrics, Mapping):
        return dict(metrics)
    # A collection of torchmetrics' is one metric, though it can be iterated.
    is_one = isinstance(metrics, str) or hasattr(metrics, "reset")
    listed = metrics if isinstance(metrics, Iterable) and not is_one else [metrics]
    listed = [metric for metric in listed if metric is not None]
    named = {_name_of(metric): metric for metric in listed}
    if len(named) < len(listed):
        raise UsageError("Two metrics have the same name. Name them in a dict.")
    return named


def _name_of(metric: Metric) -> str:
    if isinstance(metric, str):
        return metric
    name = getattr(metric, "__name__", None) or getattr(metric, "name", None)
    return (
        "metric" if name == "<lambda>" else name if isinstance(name, str) else type(metric).__name__
    )


def function_of(metric: Metric, backend: Backend) -> Callable[..., Any]:
    if callable(metric):
        return metric  # type: ignore[no-any-return]
    if not isinstance(metric, str):
        raise UsageError(
            "A metric is a name, a function f(output, *targets), or one from torchmetrics or "
            f"mx.metric, not {type_name(metric)}."
        )
    name = check_choice("metric", metric, ("accuracy", *LOSS_NAMES))
    return with_one_target(_accuracy if name == "accuracy" else backend.named_loss(name))


def _accuracy(output: Any, target: Any) -> Any:
    """Return whether each label that counts was hit. An output with a NaN hits nothing."""
    scores, labels = to_numpy(output), to_numpy(target)
    if scores.ndim == 1 or scores.shape[1] == 1:
        counted = labels.reshape(scores.shape) != IGNORED_LABEL
        scores, is_true = scores[counted], labels.reshape(scores.shape)[counted] > 0.5
        hits = [((scores > bar) == is_true) & ~np.isnan(scores) for bar in (0, 0.5)]
        return SingleOutputs(hits[0], None if ((scores < 0) | (scores > 1)).any() else hits[1])
    shape = label_shape(scores.shape, labels.shape)
    if shape is None and not np.allclose(labels.sum(axis=1), 1, atol=1e-2):
        raise DataError(
            "'accuracy' needs one class for each sample, but these targets do not sum to 1. "
            "For several labels a sample, pass a function of your own."
        )
    labels = labels.argmax(axis=1) if shape is None else labels.reshape(shape)
    hits = (scores.argmax(axis=1) == labels) & ~np.isnan(scores).any(axis=1)
    return hits[labels != IGNORED_LABEL]
