"""Runs a loader through a model, and scores the outputs."""

import itertools
import sys
import traceback
from collections.abc import Iterable, Mapping
from contextlib import nullcontext
from typing import Any

from neutral_train.backend.registry import backend_of, backend_of_model
from neutral_train.data import Loader
from neutral_train.data.sharding import is_same_on_all_ranks, may_be_unsharded, shard_loader
from neutral_train.distributed.connection import alone, world
from neutral_train.distributed.shares import noting_shares
from neutral_train.engine.batch_weight import BatchWeight, WeightFunction
from neutral_train.engine.named_metrics import Metric, by_name, function_of
from neutral_train.engine.objective import call_model, loss_field, split_batch
from neutral_train.engine.passes import start_pass
from neutral_train.engine.placement import Placement
from neutral_train.engine.scores import MeanScores, StatefulScores, refuse_repeats
from neutral_train.errors import DataError
from neutral_train.utils.seeds import derive_seed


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
        data_loader: Any iterable of batches.
        metrics: One, a list, or a dict that names them. A metric is "accuracy", the name of a
            loss, a metric from torchmetrics, `mx.metric` or GluonCV, or a function
            `f(model(batch[0]), *batch[1:])`. A function returns the batch's mean, one value per
            sample, or a dict of those. With none, `model(batch)` returns the values.
        unpack_batch_dict: Call `model(**inputs)` rather than `model(inputs)`.
        batch_weight: `f(batch)` is what a batch's mean is over, as for the Trainer.

    Example:
        held_out = [(np.random.rand(8, 4), np.arange(8) % 2)]
        scores = nt.evaluate(nn.Linear(4, 2), held_out, ["accuracy", "cross_entropy"])
    """
    purpose = _name_the_call(data_loader) if world().world_size > 1 else ""
    # An EvalHook need not know of the shares that are put together here.
    with nullcontext() if world().are_all_at(purpose) else alone(), noting_shares():
        ranks, named = world(), by_name(metrics)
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


def _name_the_call(data_loader: Any) -> str:
    """An evaluation that only some ranks make must not be taken for the others' next one."""
    callers = [
        (frame.f_code.co_name, line) for frame, line in traceback.walk_stack(sys._getframe(2))
    ]
    is_shared = isinstance(data_loader, Loader) and data_loader.split
    mark = derive_seed(str(callers), len(data_loader.dataset) if is_shared else "")
    return f"evaluate() #{mark:08x} on line {callers[0][1]}, in {callers[0][0]}"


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
    wrapped = backend.model(model)
    place = Placement.for_model(backend.arrays, wrapped, has_targets=bool(metrics))
    functions = {
        name: (function_of(metric, backend), BatchWeight(backend, wrapped, metric, batch_weight))
        for name, metric in metrics.items()
        if name not in with_state
    }
    weigh, has_batches = BatchWeight(backend, wrapped, None, batch_weight), False
    unpadded = (backend_of(loader) or backend).without_padding(loader)
    with wrapped.evaluating(), backend.arrays.no_gradients(), unpadded:
        batches = start_pass(loader)
        first = list(itertools.islice(batches, 1))
        ranks, may_repeat = world(), may_be_unsharded(loader)
        if is_same_on_all_ranks(first if may_repeat else None, ranks, purpose) and ranks.rank:
            return False  # Rank 0 has all of the data.
        for batch in map(place, itertools.chain(first, batches)):
            has_batches = True
            if not metrics:
                means.add(batch, {"loss": (loss_field(call_model(wrapped, batch, unpack)), weigh)})
                continue
            inputs, targets = split_batch(batch)
            output = call_model(wrapped, inputs, unpack)
            means.add(batch, {n: (f(output, *targets), w) for n, (f, w) in functions.items()})
            with_state.add(output, targets)
    return has_batches
