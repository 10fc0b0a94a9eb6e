"""What a run's hooks have frozen, thawed or put in evaluation mode, and what has stayed frozen."""

from collections.abc import Mapping
from typing import Any

from neutral_train.backend.contracts import Model
from neutral_train.errors import UsageError
from neutral_train.weights.left_out import Fingerprints, fingerprints


class FrozenState:
    """Only changes are state. What the script itself freezes is a setting, and stays its own."""

    def __init__(self, model: Model, is_saved: bool = True) -> None:
        if model.is_sharded and not is_saved:
            raise UsageError("A sharded model is saved whole: leave checkpoint_frozen=False out.")
        self._model, self._is_saved = model, is_saved
        self._base: Fingerprints | None = None  # The weights that were frozen at the run's start.
        self._at_start: dict[str, bool] = {}
        self._changed: dict[str, bool] = {}

    def start_training(self) -> None:
        changed = self.state_dict()
        self._model.start_training()
        self._at_start = self._model.training_flags() | {key: not on for key, on in changed.items()}
        self._model.set_training_flags(changed)
        if self._base is None and not self._is_saved:
            self._base = fingerprints(self._frozen_among(self._model.state()))

    def left_out(self, weights: Mapping[str, Any]) -> Fingerprints | None:
        """Return those of `weights` that a checkpoint can do without.

        Their values are read each time, since anything may write to a weight without a trace.
        """
        if self._is_saved:
            return None
        frozen, base = self._frozen_among(weights), self._base
        if base is None:  # The run has not started.
            return fingerprints(frozen)
        now = fingerprints({name: weight for name, weight in frozen.items() if name in base})
        return {name: each for name, each in now.items() if each == base[name]}

    def load_left_out(self, left_out: Fingerprints | None) -> None:
        """A weight that the file holds may exist nowhere else, so later files hold it too."""
        self._base = left_out or {}

    def _frozen_among(self, weights: Mapping[str, Any]) -> dict[str, Any]:
        """Under each name of a tied parameter. Statistics and other buffers are never frozen."""
        state, parameters = self._model.state(), self._model.parameters().items()
        ids = {id(state[name]) for name, p in parameters if name in state and not p.is_trainable}
        return {name: weights[name] for name, array in state.items() if id(array) in ids}

    def state_dict(self) -> dict[str, bool]:
        # Some cannot be read in evaluation mode.
        now = self._changed | self._model.training_flags()
        self._changed = {key: on for key, on in now.items() if on != self._at_start.get(key, on)}
        return dict(self._changed)

    def load_state_dict(self, state: Mapping[str, bool]) -> None:
        undone = {key: not on for key, on in self.state_dict().items()}
        self._model.set_training_flags(undone | dict(state))
        self._at_start |= {key: not on for key, on in state.items()}
        self._changed = dict(state)
