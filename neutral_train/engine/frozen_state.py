"""What a run's hooks have frozen, thawed or put in evaluation mode."""

from collections.abc import Mapping

from neutral_train.backend.contracts import Model


class FrozenState:
    """Only changes are state. What the script itself freezes is a setting, and stays its own."""

    def __init__(self, model: Model) -> None:
        self._model = model
        self._at_start: dict[str, bool] = {}
        self._changed: dict[str, bool] = {}

    def start_training(self) -> None:
        changed = self.state_dict()
        self._model.start_training()
        self._at_start = self._model.training_flags() | {key: not on for key, on in changed.items()}
        self._model.set_training_flags(changed)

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
