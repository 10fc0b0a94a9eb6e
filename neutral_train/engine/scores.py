"""Adds up metrics over batches and ranks: those that are means, and those that keep state."""

from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from neutral_train.backend.contracts import StatefulMetric
from neutral_train.backend.registry import backend_of
from neutral_train.backend.values import on_host, to_numpy
from neutral_train.distributed.communicator import LocalCommunicator
from neutral_train.engine.batch_weight import BatchWeight
from neutral_train.engine.named_metrics import SingleOutputs
from neutral_train.engine.placement import Placement
from neutral_train.errors import UsageError
from neutral_train.utils.checks import type_name


def _numbers(name: Any, result: Any) -> Iterator[tuple[str, Any]]:
    if isinstance(result, Mapping):
        for key, part in result.items():
            yield from _numbers(key, part)
        return
    values = None if isinstance(result, tuple) else to_numpy(result)
    if values is None or values.dtype.kind not in "biuf":
        raise UsageError(f"The metric {name!r} must be numeric, not {type_name(result)}.")
    yield str(name), values


def refuse_repeats(names: Sequence[str]) -> None:
    if repeated := [name for name, count in Counter(names).items() if count > 1]:
        raise UsageError(f"Two metrics return the key {repeated[0]!r}. Give each its own.")


class Score(NamedTuple):
    """What a metric has returned for a batch, and how to weigh that."""

    result: Any
    weigh: BatchWeight
    batch: Any


class MeanScores:
    def __init__(self) -> None:
        # Each name's weighted sum and total weight. A loss that is itself a sum has no weight.
        self._totals: dict[str, tuple[float, float | None]] = {}
        self._hits_as_probabilities: dict[str, float] = {}  # NaN once an output is none.

    def add(self, scores: Mapping[str, Score]) -> None:
        found = [
            (name, values, score)
            for key, score in scores.items()
            for name, values in _numbers(key, self._as_logits(key, score.result))
        ]
        refuse_repeats([name for name, _, _ in found])
        for name, values, (_, weigh, batch) in found:
            is_hits = values.dtype.kind == "b" and values.ndim == 1
            is_one = values.size == 1 and not is_hits
            weight = weigh(batch, values.ndim and 1) if is_one else len(values)
            total = float(values.mean(dtype=np.float64)) * weight if weight else 0.0
            self._add(name, total, None if weigh.is_summed else weight)

    def _as_logits(self, name: str, result: Any) -> Any:
        if not isinstance(result, SingleOutputs):
            return result
        hits = result.as_probabilities
        self._add_probabilities(name, np.nan if hits is None else float(hits.sum()))
        return result.as_logits

    def _add_probabilities(self, name: str, hits: float) -> None:
        self._hits_as_probabilities[name] = self._hits_as_probabilities.get(name, 0) + hits

    def _add(self, name: str, total: float, weight: float | None) -> None:
        so_far, weighed = self._totals.get(name, (0.0, 0.0))
        self._totals[name] = so_far + total, None if weight is None else (weighed or 0) + weight

    def merge(self, other: "MeanScores") -> None:
        for name, totals in other._totals.items():
            self._add(name, *totals)
        for name, hits in other._hits_as_probabilities.items():
            self._add_probabilities(name, hits)

    def result(self) -> dict[str, float]:
        means = {}
        for name, (total, weight) in self._totals.items():
            if not np.isnan(hits := self._hits_as_probabilities.get(name, np.nan)):
                total = hits
            means[name] = total if weight is None else total / weight if weight else np.nan
        return means


class StatefulScores:
    """Rank 0 gives every rank's batches to its own metrics, so they need not know of ranks."""

    def __init__(self, metrics: Mapping[str, Any], ranks: LocalCommunicator, purpose: str) -> None:
        self._ranks, self._purpose = ranks, f"the batches of {purpose}"
        self._metrics: dict[str, tuple[StatefulMetric, Callable[[Any], Any]]] = {}
        for name, native in metrics.items():
            if (backend := backend_of(native)) and (metric := backend.stateful_metric(native)):
                host = backend.arrays.resolve_device("cpu")
                self._metrics[name] = metric, Placement(backend.arrays, host)

    def __contains__(self, name: str) -> bool:
        return name in self._metrics

    def add(self, output: Any, targets: Sequence[Any]) -> None:
        if self._metrics:
            self._take_turn((output, targets))

    def _take_turn(self, own: Any) -> bool:
        """Return whether any rank still had a batch."""
        ranks = self._ranks
        if not any(ranks.exchange(own is not None, self._purpose)):
            return False
        sent = on_host(own) if ranks.rank else None
        batches = ranks.gather(sent, 0, self._purpose)[1:]
        for batch in filter(None, [] if ranks.rank else [own, *batches]):
            for metric, place in self._metrics.values():
                metric.update(*place(batch))
        return True

    def sit_out(self) -> bool:
        """Take a turn without a batch. Return whether any rank still had one."""
        return bool(self._metrics) and self._take_turn(None)

    def finish(self) -> None:
        while self.sit_out():
            pass

    def result(self) -> list[tuple[str, float]]:
        """A vector, such as a score for each class, gives "name/0", "name/1" and so on."""
        found = []
        for key, (metric, _) in self._metrics.items():
            for name, values in _numbers(key, metric.result()):
                for index in np.ndindex(values.shape):
                    full_name = "/".join([name, *map(str, index)]) if values.size > 1 else name
                    found.append((full_name, float(values[index])))
        return found
