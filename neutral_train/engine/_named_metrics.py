"""Turns the `metrics` argument into functions by name, and holds the built-in ones."""

from collections.abc import Callable, Iterable, Mapping
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from neutral_train._checks import check_choice, type_name
from neutral_train._loss_shapes import IGNORED_LABEL, LOSS_NAMES, label_shape
from neutral_train.backend._convert import to_numpy
from neutral_train.backend.contracts import Backend
from neutral_train.engine._objective import with_one_target
from neutral_train.errors import DataError, UsageError

Metric = str | Callable[..., Any]


class Counted(NamedTuple):
    """A sum over the labels that count, which may be fewer or more than the samples."""

    total: float
    num_labels: int


def functions_by_name(metrics: Any, backend: Backend) -> dict[str, Callable[..., Any]]:
    if not isinstance(metrics, Mapping):
        is_list = isinstance(metrics, Iterable) and not isinstance(metrics, str)
        listed = list(metrics) if is_list else [] if metrics is None else [metrics]
        metrics = {_name_of(metric): metric for metric in listed}
        if len(metrics) < len(listed):
            raise UsageError("Two metrics have the same name. Name them in a dict.")
    return {name: _function(metric, backend) for name, metric in metrics.items()}


def _name_of(metric: Metric) -> str:
    name = metric if isinstance(metric, str) else getattr(metric, "__name__", type(metric).__name__)
    return "metric" if name == "<lambda>" else name


def _function(metric: Metric, backend: Backend) -> Callable[..., Any]:
    if callable(metric):
        return metric
    if not isinstance(metric, str):
        raise UsageError(
            f"A metric is a name or a function f(output, *targets), not {type_name(metric)}."
        )
    name = check_choice("metric", metric, ("accuracy", *LOSS_NAMES))
    if name == "accuracy":
        return with_one_target(_accuracy)
    loss = backend.named_loss(name)
    return with_one_target(partial(_over_counted_labels, loss) if name == "cross_entropy" else loss)


def _over_counted_labels(loss: Callable[..., Any], output: Any, target: Any) -> Any:
    if label_shape(output.shape, target.shape) is None:
        return loss(output, target)
    count = int((to_numpy(target) != IGNORED_LABEL).sum())
    return Counted(to_numpy(loss(output, target)).item() * count if count else 0.0, count)


def _accuracy(output: Any, target: Any) -> Any:
    scores, labels = to_numpy(output), to_numpy(target)
    if scores.ndim == 1 or scores.shape[1] == 1:  # One logit for each sample.
        return (scores > 0) == (labels.reshape(scores.shape) > 0.5)
    shape = label_shape(scores.shape, labels.shape)
    if shape is None and not np.allclose(labels.sum(axis=1), 1, atol=1e-2):
        raise DataError(
            "'accuracy' needs one class for each sample, but these targets do not sum to 1. "
            "For several labels a sample, pass a function of your own."
        )
    labels = labels.argmax(axis=1) if shape is None else labels.reshape(shape)
    hits = (scores.argmax(axis=1) == labels)[labels != IGNORED_LABEL]
    return Counted(float(hits.sum()), hits.size)
