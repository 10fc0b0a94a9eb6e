"""What the checks of `diagnose` work on."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeVar

from neutral_train.debug.model_probe import ModelProbe
from neutral_train.debug.nonfinite import StepReplay
from neutral_train.engine.objective import TOTAL_LOSS, LossFunction, StepFunction

Result = TypeVar("Result")


@dataclass
class DiagnosisContext:
    probe: ModelProbe
    loss_fn: LossFunction
    unpack: bool
    batches: list[Any]  # In NumPy.
    step_fn: StepFunction = None

    def run_in_train_mode(self, work: Callable[[], Result]) -> Result:
        """Run `work` on copies, in the mode that `train` would start in."""

        def in_mode() -> Result:
            with self.probe.inspector.mode(True, True):
                return work()

        return self.probe.run_on_copies(
            in_mode, also=self.loss_fn if self.step_fn is None else self.step_fn
        )

    def replay(self) -> StepReplay:
        return StepReplay(self.probe, self.loss_fn, self.unpack, step_fn=self.step_fn)

    def loss(self, batch: Any) -> Any:
        objective = self.probe.objective(self.loss_fn, self.unpack, step_fn=self.step_fn)
        return objective.losses_in_present_mode(self.probe.place(batch))[TOTAL_LOSS]
