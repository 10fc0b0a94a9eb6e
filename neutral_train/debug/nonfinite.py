"""Replays a step, to find where NaN or infinity begins."""

from collections.abc import Callable
from typing import Any

import numpy as np

from neutral_train.backend.contracts import Precision
from neutral_train.debug.census import Census, census
from neutral_train.debug.model_probe import ModelProbe, on_host
from neutral_train.debug.trace import Trace, between
from neutral_train.engine.objective import TOTAL_LOSS, LossFunction
from neutral_train.utils.checks import listing
from neutral_train.utils.nested import leaves_with_paths


def find_nonfinite(
    model: Any, batch: Any, loss_fn: LossFunction = None, *, unpack_batch_dict: bool = False
) -> str | None:
    """Say where a training step on `batch` first gives NaN or infinity. None if nowhere."""
    return Replay(ModelProbe(model), loss_fn, unpack_batch_dict).first_fault(batch)


class Replay:
    def __init__(
        self,
        look: ModelProbe,
        loss_fn: LossFunction,
        unpack: bool,
        precision: Precision | None = None,
    ) -> None:
        self.look, self.loss_fn = look, loss_fn
        self._precision = precision or look.backend.precision(look.model, None)
        self._objective = look.objective(loss_fn, unpack, self._precision)

    def run(self, batch: Any, random_state: Any, around: Any, then: Callable[[Any], Any]) -> Any:
        """Compute the losses as the step did, on copies, and give them to `then`."""
        look = self.look

        def work() -> Any:
            if random_state is not None:
                look.arrays.set_random_state(random_state)
            with look.inspector.intercepting(around), self._precision.training_scope():
                return then(self._objective.losses(look.place(batch)))

        return look.aside(work, also=self.loss_fn)

    def first_fault(self, batch: Any, random_state: Any = None) -> str | None:
        return (
            self._in_the_batch(batch, lambda found: found.is_more_than_a_mask)
            or self._in_the_weights()
            or self._in_forward(batch, random_state)
            or self._in_backward(batch, random_state)
        )

    def _in_the_batch(self, batch: Any, is_bad: Callable[[Census], bool]) -> str | None:
        for path, values in leaves_with_paths(on_host(batch), "batch"):
            if isinstance(values, np.ndarray) and is_bad(found := census(values)):
                index = np.argwhere(~np.isfinite(values))[0].tolist()
                return f"It is in the input: {path} has {found}, first at {index}. Mend the data."
        return None

    def _in_the_weights(self) -> str | None:
        weights = self.look.weights()
        if bad := [name for name, each in weights.items() if census(each).is_more_than_a_mask]:
            return (
                f"It is in the weights of {self.look.name(self.look.owner(bad[0]))}: {bad[0]} has "
                f"{census(weights[bad[0]])}. Check their initialisation, or the file that they "
                "came from."
            )
        return None

    def _in_forward(self, batch: Any, random_state: Any) -> str | None:
        trace = Trace(census)
        losses = self.run(batch, random_state, trace.around, on_host)
        terms = [name for name, loss in losses.items() if not np.isfinite(loss).all()]
        events = trace.events
        first = next((n for n, e in enumerate(events) if e.values.is_more_than_a_mask), len(events))
        if first == len(events) and not terms:
            return None
        while first and not events[first - 1].values.is_finite:  # This -inf was no mask.
            first -= 1
        if first == len(events):
            named = [repr(name) for name in terms if name != TOTAL_LOSS]
            return (
                f"It begins in the loss{f' term {listing(named)}' if named else ''}: the model's "
                f"outputs are finite, up to {events[-1].values.largest:.3g}. Look there for "
                "log(0), 0/0, or a mean over nothing."
            )
        if first == 0:
            return self._in_the_batch(batch, lambda found: not found.is_finite)
        largest = events[first - 1].values.largest
        advice = (
            "Values this large come from too high a learning rate, or a missing normalisation."
            if largest > 1e4
            else "Look there for log, sqrt, exp or a division."
        )
        return (
            f"It begins in {between(self.look, events, first)}, which turns finite values of up "
            f"to {largest:.3g} into {events[first].values}. {advice}"
        )

    def _in_backward(self, batch: Any, random_state: Any) -> str | None:
        look, trace = self.look, Trace(lambda tree: None)
        taps: list[tuple[int, Any]] = []  # Each with the number of its event.

        in_backward: list[bool] = []

        def tapped(tree: Any, event: int) -> Any:
            return look.tapped(tree, lambda handle: taps.append((event, handle)))

        def around(path: str, forward: Any, args: Any, kwargs: Any) -> Any:
            if in_backward:  # Activation checkpointing calls layers again.
                return forward(*args, **kwargs)
            # The batch itself needs no gradient, and a layer that works in place needs no copy.
            if trace.events and not getattr(look.layers[path], "inplace", False):
                args, kwargs = tapped((args, kwargs), len(trace.events))
            return tapped(trace.around(path, forward, args, kwargs), len(trace.events) - 1)

        def differentiate(losses: Any) -> Any:
            in_backward.append(True)
            named, at_taps = look.inspector.gradients(losses[TOTAL_LOSS], [h for _, h in taps])
            bad_events = [
                n for (n, _), g in zip(taps, at_taps, strict=True) if not census(g).is_finite
            ]
            return [name for name, g in named.items() if not census(g).is_finite], bad_events

        names, bad_events = self.run(batch, random_state, around, differentiate)
        if not names:
            return None
        advice = "Look there for sqrt, log, pow or norm at 0, or a `where` that hides a NaN."
        after = max(bad_events, default=-1) + 1
        if after == len(trace.events):
            place = "the loss"
        else:
            place = (
                between(look, trace.events, after) if after else look.name(look.owner(names[-1]))
            )
        return f"The forward pass is finite. It begins in the gradient of {place}. {advice}"
