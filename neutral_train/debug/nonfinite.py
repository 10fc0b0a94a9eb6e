"""Replays a step, to find where NaN or infinity begins."""

from collections.abc import Callable
from typing import Any

import numpy as np

from neutral_train.backend.contracts import Around, Precision
from neutral_train.debug.model_probe import ModelProbe, tree_to_numpy
from neutral_train.debug.nonfinite_counts import NonFiniteCounts, count_nonfinite
from neutral_train.debug.trace import Trace, describe_span
from neutral_train.engine.objective import TOTAL_LOSS, LossFunction, StepFunction
from neutral_train.utils.checks import listing
from neutral_train.utils.nested import leaves_with_paths


def find_nonfinite(
    model: Any,
    batch: Any,
    loss_fn: LossFunction = None,
    *,
    unpack_batch_dict: bool = False,
    step_fn: StepFunction = None,
) -> str | None:
    """Find where a training step first gives NaN or infinity.

    It checks the batch, the weights, the forward pass, the loss and the gradients, in that order.
    The step runs on copies, so the model does not change.

    Args:
        model: A model of either framework.
        batch: A batch as the Trainer takes it: `(inputs, *targets)` if there is a `loss_fn`.
        loss_fn: The name of a loss, a function `f(output, *targets)`, or None if the model returns
            its loss.
        unpack_batch_dict: Pass a dict of inputs to the model as keyword arguments.
        step_fn: `f(model, batch)` returns the loss, in place of `loss_fn`.

    Returns:
        The place and its likely cause, in words. None if the step is sound.

    Example:
        batch = np.full((2, 4), np.nan), np.zeros((2, 1))
        assert "in the input" in nt.debug.find_nonfinite(nn.Linear(4, 1), batch, "mse")
    """
    replay = StepReplay(ModelProbe(model), loss_fn, unpack_batch_dict, step_fn=step_fn)
    return replay.locate_nonfinite(batch)


class StepReplay:
    """Runs a training step again on copies of the weights, with every layer call intercepted."""

    def __init__(
        self,
        probe: ModelProbe,
        loss_fn: LossFunction,
        unpack: bool,
        precision: Precision | None = None,
        step_fn: StepFunction = None,
    ) -> None:
        self.probe, self.loss_fn, self._step_fn = probe, loss_fn, step_fn
        self._precision = precision or probe.backend.precision(probe.model, None)
        self._objective = probe.objective(loss_fn, unpack, self._precision, step_fn)

    def run(
        self, batch: Any, random_state: Any, around: Around, on_losses: Callable[[Any], Any]
    ) -> Any:
        """Compute the losses as the step did, on copies, and give them to `on_losses`."""
        probe = self.probe

        def work() -> Any:
            if random_state is not None:
                probe.arrays.set_random_state(random_state)
            with probe.inspector.intercepting(around), self._precision.training_scope():
                return on_losses(self._objective.losses(probe.place(batch)))

        return probe.run_on_copies(
            work, also=self.loss_fn if self._step_fn is None else self._step_fn
        )

    def locate_nonfinite(self, batch: Any, random_state: Any = None) -> str | None:
        return (
            self._in_batch(batch, lambda counts: counts.has_nan_or_posinf)
            or self._in_weights()
            or self._in_forward(batch, random_state)
            or self._in_backward(batch, random_state)
        )

    def _in_batch(self, batch: Any, is_bad: Callable[[NonFiniteCounts], bool]) -> str | None:
        for path, values in leaves_with_paths(tree_to_numpy(batch), "batch"):
            if isinstance(values, np.ndarray) and is_bad(counts := count_nonfinite(values)):
                index = np.argwhere(~np.isfinite(values))[0].tolist()
                return f"It is in the input: {path} has {counts}, first at {index}. Mend the data."
        return None

    def _in_weights(self) -> str | None:
        for name, values in self.probe.weights().items():
            if (counts := count_nonfinite(values)).has_nan_or_posinf:
                return (
                    f"It is in the weights of {self.probe.name(self.probe.owner(name))}: {name} "
                    f"has {counts}. Check their initialisation, or the file that they came from."
                )
        return None

    def _in_forward(self, batch: Any, random_state: Any) -> str | None:
        trace = Trace(count_nonfinite)
        losses = self.run(batch, random_state, trace.around, tree_to_numpy)
        terms = [name for name, loss in losses.items() if not np.isfinite(loss).all()]
        events = trace.events
        first = next((n for n, e in enumerate(events) if e.values.has_nan_or_posinf), len(events))
        if first == len(events) and TOTAL_LOSS not in terms:  # Others may be only logged.
            return None
        while first and not events[first - 1].values.is_finite:  # This -inf was no mask.
            first -= 1
        if first == 0:
            in_batch = self._in_batch(batch, lambda counts: not counts.is_finite)
            before = "It begins in step_fn, before any layer is called. Look at what it computes."
            return in_batch or (before if self._step_fn is not None else None)
        if first == len(events):
            named = [repr(name) for name in terms if name != TOTAL_LOSS]
            return (
                f"It begins in the loss{f' term {listing(named)}' if named else ''}: the model's "
                f"outputs are finite, up to {events[-1].values.largest:.3g}. Look there for "
                "log(0), 0/0, or a mean over nothing."
            )
        largest = events[first - 1].values.largest
        advice = (
            "Values this large come from too high a learning rate, or a missing normalisation."
            if largest > 1e4
            else "Look there for log, sqrt, exp or a division."
        )
        return (
            f"It begins in {describe_span(self.probe, events, first)}, which turns finite values "
            f"of up to {largest:.3g} into {events[first].values}. {advice}"
        )

    def _in_backward(self, batch: Any, random_state: Any) -> str | None:
        probe, trace = self.probe, Trace(lambda tree: None)
        taps: list[tuple[int, Any]] = []  # Each with the number of its event.
        in_backward: list[bool] = []

        def tapped(tree: Any, event: int) -> Any:
            return probe.tap_gradients(tree, lambda handle: taps.append((event, handle)))

        def around(path: str, forward: Callable[..., Any], args: Any, kwargs: Any) -> Any:
            if in_backward:  # Activation checkpointing calls layers again.
                return forward(*args, **kwargs)
            # The batch itself needs no gradient, and a layer that works in place needs no copy.
            if trace.events and not getattr(probe.layers[path], "inplace", False):
                args, kwargs = tapped((args, kwargs), len(trace.events))
            return tapped(trace.around(path, forward, args, kwargs), len(trace.events) - 1)

        def differentiate(losses: Any) -> Any:
            in_backward.append(True)
            named, at_taps = probe.inspector.gradients(losses[TOTAL_LOSS], [h for _, h in taps])
            bad_events = [n for (n, _), g in zip(taps, at_taps, strict=True) if not _is_finite(g)]
            return [name for name, g in named.items() if not _is_finite(g)], bad_events

        names, bad_events = self.run(batch, random_state, around, differentiate)
        if not names:
            return None
        advice = "Look there for sqrt, log, pow or norm at 0, or a `where` that hides a NaN."
        after = max(bad_events, default=-1) + 1
        if after == len(trace.events):
            place = "the loss"
        elif after:
            place = describe_span(probe, trace.events, after)
        else:
            place = probe.name(probe.owner(names[-1]))
        return f"The forward pass is finite. It begins in the gradient of {place}. {advice}"


def _is_finite(gradient: Any) -> bool:
    return count_nonfinite(gradient).is_finite
