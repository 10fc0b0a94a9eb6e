"""Runs a loader through a model, and scores the outputs."""

import itertools
from collections.abc import Iterable, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np

from neutral_train.backend.contracts import Backend, Model, Reduction
from neutral_train.backend.registry import backend_of, backend_of_model
from neutral_train.data.sharding import is_same_on_all_ranks, may_be_unsharded, shard_loader
from neutral_train.distributed.connection import world
from neutral_train.engine.batch_weight import BatchWeight, WeightFunction
from neutral_train.engine.labelled_batch import labels_of, logits_of, scored_rows
from neutral_train.engine.lockstep import in_lockstep
from neutral_train.engine.model_call import ModelCall
from neutral_train.engine.named_metrics import Metric, by_name, function_of
from neutral_train.engine.objective import is_score, loss_field, split_batch
from neutral_train.engine.passes import start_pass
from neutral_train.engine.placement import Placement
from neutral_train.engine.scores import MeanScores, Score, StatefulScores, refuse_repeats
from neutral_train.engine.shared_call import ranks_that_call
from neutral_train.errors import DataError


def evaluate(
    model: Any,
    data_loader: Iterable[Any],
    metrics: Metric | Iterable[Metric] | Mapping[str, Metric] | None = None,
    *,
    unpack_batch_dict: bool = False,
    batch_weight: WeightFunction = None,
) -> dict[str, float]:
    """Return each metric over all samples, computed in evaluation mode and without gradients.

    Where every rank makes this call, each evaluates its share and all get the whole result.

    Args:
        model: A `torch.nn.Module` or a Gluon block. Its mode is put back afterwards.
        data_loader: Any iterable of batches: `(inputs, *targets)`, or dicts with "labels".
        metrics: One, a list, or a dict that names them. A metric is "accuracy", the name of a
            loss, a metric from torchmetrics, `mx.metric` or GluonCV, or a function
            `f(model(batch[0]), *batch[1:])`. A function returns the batch's mean, one value per
            sample, or a dict of those. With none, `model(batch)` returns the values. For a dict
            batch a function gets `(output.logits, batch["labels"])`, and other metrics get a row
            for each label that counts, shifted for a causal language model.
        unpack_batch_dict: Call `model(**inputs)`, whatever the model's signature.
        batch_weight: `f(batch)` is what a batch's mean is over, as for the Trainer.

    Example:
        held_out = [(np.random.rand(8, 4), np.arange(8) % 2)]
        scores = nt.evaluate(nn.Linear(4, 2), held_out, ["accuracy", "cross_entropy"])
    """
    with ranks_that_call("evaluate", data_loader) as (ranks, purpose):
        named = by_name(metrics)
        means, with_state = MeanScores(), StatefulScores(named, ranks, purpose)
        loader = shard_loader(data_loader, ranks)
        options = unpack_batch_dict, batch_weight
        has_batches = _run(model, loader, named, means, with_state, purpose, *options)
        with_state.finish()
        if not any(ranks.exchange(has_batches, f"the end of {purpose}")):
            raise DataError("The evaluation loader gave no batch. A generator runs only once.")
        with ranks.failing_together():
            own = means, [] if ranks.rank else with_state.result()
        everyone = ranks.exchange(own, f"the end of {purpose}")
    whole = MeanScores()
    for theirs, _ in everyone:
        whole.merge(theirs)
    scores = [*whole.result().items(), *everyone[0][1]]
    refuse_repeats([name for name, _ in scores])
    return dict(scores)


def _run(
    model: Any,
    loader: Any,
    metrics: Mapping[str, Metric],
    means: MeanScores,
    with_state: StatefulScores,
    purpose: str,
    unpack: bool,
    batch_weight: WeightFunction,
) -> bool:
    """Return whether there was a batch."""
    backend = backend_of_model(model)
    wrapped = backend.inference_model(model)
    place = Placement.for_model(backend.arrays, wrapped, has_targets=bool(metrics))
    call, scorer = (
        ModelCall(wrapped, unpack),
        _Scorer(backend, wrapped, metrics, means, with_state, batch_weight),
    )
    weigh, has_batches = BatchWeight(backend, wrapped, None, batch_weight), False
    unpadded = (backend_of(loader) or backend).without_padding(loader)
    lockstep = in_lockstep(wrapped, backend.arrays, with_state.sit_out)
    with wrapped.evaluating(), backend.arrays.no_gradients(), unpadded, lockstep:
        batches = start_pass(loader)
        first = list(itertools.islice(batches, 1))
        ranks, may_repeat = world(), may_be_unsharded(loader)
        if is_same_on_all_ranks(first if may_repeat else None, ranks, purpose) and ranks.rank:
            return False  # Rank 0 has all of the data.
        for batch in map(place, itertools.chain(first, batches)):
            has_batches = True
            if not metrics:
                means.add({"loss": Score(_own_scores(call(batch)), weigh, batch)})
            elif isinstance(batch, Mapping):
                labels = labels_of(batch)
                scorer.add_labelled(
                    logits_of(call(call.without_unused_labels(batch))), labels, batch
                )
            else:
                inputs, targets = split_batch(batch)
                scorer.add(call(inputs), targets, batch)
    return has_batches


def _own_scores(output: Any) -> Any:
    """Beside a loss, a plain dict may hold scores for each sample, and predictions."""
    if isinstance(output, Mapping) and "loss" in output and not hasattr(output, "loss"):
        return {name: value for name, value in output.items() if is_score(value)}
    return loss_field(output)


class _Scorer:
    """Gives a batch's output to each metric, in the form that it takes."""

    def __init__(
        self,
        backend: Backend,
        model: Model,
        metrics: Mapping[str, Metric],
        means: MeanScores,
        with_state: StatefulScores,
        batch_weight: WeightFunction,
    ) -> None:
        self._rows = partial(scored_rows, backend.arrays, model)
        self._means, self._with_state = means, with_state
        self._functions = {
            name: (function_of(metric, backend), BatchWeight(backend, model, metric, batch_weight))
            for name, metric in metrics.items()
            if name not in with_state
        }
        self._by_row = {  # All but the user's own functions.
            name
            for name, metric in metrics.items()
            if name in with_state
            or isinstance(metric, str)
            or backend.reduction(metric) != Reduction()
        }

    def add(self, output: Any, targets: Sequence[Any], batch: Any) -> None:
        functions = self._functions.items()
        self._means.add({name: Score(f(output, *targets), w, batch) for name, (f, w) in functions})
        self._with_state.add(logits_of(output), targets)

    def add_labelled(self, logits: Any, labels: Any, batch: Mapping[str, Any]) -> None:
        rows, scores = self._rows(logits, batch) if self._by_row else None, {}
        for name, (function, weigh) in self._functions.items():
            if name not in self._by_row:
                scores[name] = Score(function(logits, labels), weigh, batch)
            elif rows is None:
                scores[name] = Score(np.empty(0), weigh, batch)
            else:
                scores[name] = Score(function(*rows), weigh, batch if weigh.given else rows)
        self._means.add(scores)
        if rows is not None:
            self._with_state.add(rows[0], rows[1:])
