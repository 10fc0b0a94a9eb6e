"""What the checks of `diagnose` work on."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeVar

from neutral_train.debug.model_probe import ModelProbe
from neutral_train.debug.nonfinite import Replay
from neutral_train.engine.objective import TOTAL_LOSS, LossFunction

Result = TypeVar("Result")


@dataclass
class CheckInputs:
    look: ModelProbe
    loss_fn: LossFunction
    unpack: bool
    batches: list[Any]  # In NumPy.

    def in_training(self, work: Callable[[], Result]) -> Result:
        """Run `work` on copies, in the mode that `train` would start in."""

        def in_mode() -> Result:
            with self.look.inspector.mode(True, True):
                return work()

        return self.look.aside(in_mode, also=self.loss_fn)

    def replay(self) -> Replay:
        return Replay(self.look, self.loss_fn, self.unpack)

    def loss(self, batch: Any) -> Any:
        objective = self.look.objective(self.loss_fn, self.unpack)
        return objective.losses_in_present_mode(self.look.place(batch))[TOTAL_LOSS]
