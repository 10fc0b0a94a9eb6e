"""An exponential moving average of the weights."""

from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import numpy as np

from neutral_train.backend.contracts import Arrays
from neutral_train.engine.placement import Placement
from neutral_train.errors import UsageError
from neutral_train.hooks.base import HookBase
from neutral_train.hooks.eval_hook import EvalHook
from neutral_train.utils.checks import check_number

__all__ = ["EMAHook"]


class EMAHook(HookBase):
    """After each update, average = decay * average + (1 - decay) * weight.

    The average starts at the initial weights, and covers normalisation statistics too. An
    `EvalHook` sees the averaged weights. So does any code inside `with hook.averaged():`, such as
    an export.

    Args:
        decay: From 0 to below 1, such as 0.999.

    Attributes:
        used_after: How many iterations were complete when code other than an `EvalHook` last saw
            the averages.
    """

    used_after: int | None = None

    def __init__(self, decay: float) -> None:
        self._decay = check_number("decay", decay, below=1)
        self._averages: dict[str, Any] = {}
        self._first_names: dict[str, str] = {}  # For the further names of tied weights.
        self._masks: set[str] = set()  # Constants with infinities, whose average would be NaN.
        self._set_aside: dict[str, Any] = {}
        self._has_seen_a_backward = False

    def before_train(self) -> None:
        self._has_seen_a_backward = False
        self._start_averages(self._weights())

    def after_backward(self) -> None:
        if not self._has_seen_a_backward:  # Deferred weights exist now, and are still initial.
            self._has_seen_a_backward = True
            self._start_averages(self._weights())

    def after_update(self) -> None:
        weights = self._weights()
        self._start_averages(weights)
        names = [name for name in weights if name in self._averages]
        averages, sources = ([each[name] for name in names] for each in (self._averages, weights))
        self._arrays.move_towards(averages, sources, 1 - self._decay)

    @property
    def _arrays(self) -> Arrays:
        return self.trainer.run_state.backend.arrays

    def _weights(self) -> dict[str, Any]:
        """A tied weight has one average, under its first name."""
        arrays, firsts = self._arrays, dict[int, tuple[str, Any]]()
        for name, value in self.trainer.run_state.model.state().items():
            if arrays.is_array(value) and arrays.is_float(value):
                first, _ = firsts.setdefault(id(value), (name, value))
                if first != name:
                    self._first_names[name] = first
                    self._averages.pop(name, None)
                else:
                    self._first_names.pop(name, None)
        return dict(firsts.values())

    def _under_all_names(self, values: Mapping[str, Any]) -> dict[str, Any]:
        tied = {name: values[first] for name, first in self._first_names.items() if first in values}
        return {**values, **tied}

    def _start_averages(self, weights: Mapping[str, Any]) -> None:
        arrays = self._arrays
        for name, weight in weights.items():
            if name in self._averages or name in self._masks:
                continue
            if np.isfinite(arrays.to_numpy_briefly(arrays.local(weight))).all():
                self._averages[name] = arrays.widen(arrays.copy(weight))
            else:
                self._masks.add(name)

    @contextmanager
    def averaged(self) -> Iterator[None]:
        """Put the averaged weights into the model, and the training weights back afterwards."""
        if not self._averages:
            raise UsageError("There is no average yet: train, or load a checkpoint, first.")
        state = self.trainer.run_state
        if not (state.hooks.running and isinstance(state.hooks.running[1], EvalHook)):
            self.used_after = state.progress.num_iters_completed
        # Once the best weights are back, the last average must not take their place.
        if self._set_aside or any(getattr(hook, "is_restored", False) for hook in state.hooks):
            yield
            return
        arrays = self._arrays
        weights = {name: w for name, w in self._weights().items() if name in self._averages}
        self._set_aside = {name: arrays.copy(weight) for name, weight in weights.items()}
        try:
            arrays.assign(list(weights.values()), [self._averages[name] for name in weights])
            yield
        finally:
            state.model.state()  # A sharded model then lets go of the copies that it has gathered.
            arrays.assign(list(weights.values()), list(self._set_aside.values()))
            self._set_aside = {}

    def evaluation_scope(self) -> AbstractContextManager[object]:
        return self.averaged()

    def training_weights(self) -> Mapping[str, Any]:
        return self._under_all_names(self._set_aside)

    def state_dict(self) -> dict[str, Any]:
        """Return the averages, without a copy."""
        return {"averages": self._under_all_names(self._averages), "starts_from_weights": True}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Go on from a `state` that `state_dict` returned."""
        place = Placement(self._arrays, self.trainer.run_state.model.device)
        self._averages = place(dict(state["averages"]))  # Another framework may have made them.
