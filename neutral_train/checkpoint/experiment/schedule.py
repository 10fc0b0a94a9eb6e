"""A schedule's settings, whichever library it comes from."""

from typing import Any

from neutral_train.checkpoint.experiment.settings import Describer

# Its position, and what belongs to the optimizer.
_NO_SETTINGS = (
    *("optimizer", "base_lrs", "last_epoch", "_last_lr", "_step_count", "_is_initial"),
    *("_get_lr_called_within_step", "_target", "_clock", "_written", "_metrics", "_num_steps"),
    "_earlier_clocks",
)


def describe_schedule(schedule: Any) -> dict[str, Any]:
    described: dict[str, Any] = {"type": "None"}
    return described if schedule is None else Describer().whole(schedule, _NO_SETTINGS)
