"""Runs a loader through a model, and averages metrics by sample count."""

import sys
import traceback
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import nullcontext
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from neutral_train._checks import check_choice, type_name
from neutral_train._loss_shapes import IGNORED_LABEL, LOSS_NAMES, label_shape
from neutral_train._seeds import derive_seed
from neutral_train.backend._convert import to_numpy
from neutral_train.backend.contracts import Backend
from neutral_train.backend.registry import backend_of, backend_of_model
from neutral_train.data import Loader
from neutral_train.distributed._world import alone, world
from neutral_train.engine._objective import call_model, split_batch, with_one_target
from neutral_train.engine._passes import start_pass
from neutral_train.engine._placement import Placement
from neutral_train.engine._sample_count import count_samples
from neutral_train.errors import DataError, UsageError

Metric = str | Callable[..., Any]


class _Counted(NamedTuple):
    """A sum over the labels that count, which may be fewer or more than the samples."""

    total: float
    num_labels: int


def evaluate(
    model: Any,
    data_loader: Iterable[Any],
    metrics: Metric | Iterable[Metric] | Mapping[str, Metric] | None = None,
    *,
    unpack_batch_dict: bool = False,
) -> dict[str, float]:
    """Return each metric's mean over all samples, in evaluation mode and without gradients.

    A metric is "accuracy", the name of a loss, or a function `f(model(batch[0]), *batch[1:])`.
    It returns the batch's mean, one value per sample, or a dict of those, in any framework's
    arrays. Give one metric, a list, or a dict that names them. With none, `model(batch)` returns
    the values.

    Where every rank makes this call, each evaluates its share and all get the whole result.
    """
    ranks = world()
    purpose = _name_the_call(data_loader) if ranks.world_size > 1 else ""
    together = ranks.are_all_at(purpose)
    with nullcontext() if together else alone():
        own = _sum_up(model, data_loader, metrics, unpack_batch_dict)
    sums: dict[str, float] = {}
    counts: Counter[str] = Counter()
    for totals in ranks.exchange(own, f"the end of {purpose}") if together else [own]:
        for name, (total, count) in totals.items():
            sums[name] = sums.get(name, 0.0) + total
            counts[name] += count
    if not sums:
        raise DataError("The evaluation loader gave no batch. A generator runs only once.")
    return {name: total / counts[name] if counts[name] else np.nan for name, total in sums.items()}


def _name_the_call(data_loader: Any) -> str:
    """An evaluation that only some ranks make must not be taken for the others' next one."""
    callers = [
        (frame.f_code.co_name, line) for frame, line in traceback.walk_stack(sys._getframe(2))
    ]
    is_shared = isinstance(data_loader, Loader) and data_loader.split
    mark = derive_seed(str(callers), len(data_loader.dataset) if is_shared else "")
    return f"evaluate() #{mark:08x} on line {callers[0][1]}, in {callers[0][0]}"


def _sum_up(
    model: Any, data_loader: Iterable[Any], metrics: Any, unpack_batch_dict: bool
) -> dict[str, tuple[float, int]]:
    backend = backend_of_model(model)
    wrapped = backend.model(model)
    place = Placement(backend.arrays, wrapped.device, wrapped.float_type)
    functions = _by_name(metrics, backend)
    totals: dict[str, tuple[float, int]] = {}
    unpadded = (backend_of(data_loader) or backend).without_padding(data_loader)
    with wrapped.evaluating(), backend.arrays.no_gradients(), unpadded:
        for batch in map(place, start_pass(data_loader)):
            if functions:
                inputs, targets = split_batch(batch)
                output = call_model(wrapped, inputs, unpack_batch_dict)
                results = {name: function(output, *targets) for name, function in functions.items()}
            else:
                results = {"loss": call_model(wrapped, batch, unpack_batch_dict)}
            for name, total, count in _totals(results, count_samples(batch)):
                so_far, counted = totals.get(name, (0.0, 0))
                totals[name] = (so_far + total, counted + count)
    return totals


def _by_name(metrics: Any, backend: Backend) -> dict[str, Callable[..., Any]]:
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
    return _Counted(to_numpy(loss(output, target)).item() * count if count else 0.0, count)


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
    return _Counted(float(hits.sum()), hits.size)


def _totals(results: Mapping[Any, Any], num_samples: int) -> Iterator[tuple[str, float, int]]:
    """Yield each metric's name, its sum over the batch, and the count that the sum is of."""
    for name, result in results.items():
        if isinstance(result, Mapping):
            yield from _totals(result, num_samples)
        elif isinstance(result, _Counted):
            yield name, *result
        else:
            values = None if isinstance(result, tuple) else to_numpy(result)
            if values is None or values.dtype.kind not in "biuf":
                raise UsageError(f"The metric {name!r} must be numeric, not {type_name(result)}.")
            count = num_samples if values.size == 1 else len(values)
            yield str(name), float(values.mean(dtype=np.float64)) * count if count else 0.0, count
