"""Runs a loader through a model, and averages metrics by sample count."""

import sys
import traceback
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from contextlib import nullcontext
from typing import Any

import numpy as np

from neutral_train._checks import type_name
from neutral_train._seeds import derive_seed
from neutral_train.backend._convert import to_numpy
from neutral_train.backend.registry import backend_of, backend_of_model
from neutral_train.data import Loader
from neutral_train.distributed._world import alone, world
from neutral_train.engine._named_metrics import Counted, Metric, functions_by_name
from neutral_train.engine._objective import call_model, split_batch
from neutral_train.engine._passes import start_pass
from neutral_train.engine._placement import Placement
from neutral_train.engine._sample_count import count_samples
from neutral_train.errors import DataError, UsageError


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
    place = Placement.for_model(backend.arrays, wrapped)
    functions = functions_by_name(metrics, backend)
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
            found = list(_totals(results, count_samples(batch)))
            _refuse_repeats([name for name, _, _ in found])
            for name, total, count in found:
                so_far, counted = totals.get(name, (0.0, 0))
                totals[name] = (so_far + total, counted + count)
    return totals


def _refuse_repeats(names: list[str]) -> None:
    if repeated := [name for name, count in Counter(names).items() if count > 1]:
        raise UsageError(f"Two metrics return the key {repeated[0]!r}. Give each its own.")


def _totals(results: Mapping[Any, Any], num_samples: int) -> Iterator[tuple[str, float, int]]:
    """Yield each metric's name, its sum over the batch, and the count that the sum is of."""
    for name, result in results.items():
        if isinstance(result, Mapping):
            yield from _totals(result, num_samples)
        elif isinstance(result, Counted):
            yield name, *result
        else:
            values = None if isinstance(result, tuple) else to_numpy(result)
            if values is None or values.dtype.kind not in "biuf":
                raise UsageError(f"The metric {name!r} must be numeric, not {type_name(result)}.")
            count = num_samples if values.size == 1 else len(values)
            yield str(name), float(values.mean(dtype=np.float64)) * count if count else 0.0, count
