"""The points at which a run calls its hooks."""

from collections.abc import Mapping
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import Any

from neutral_train.engine.progress import Progress


class Stages:
    """What a hook may override. `HookBase` adds what it may call."""

    priority: int = 5

    def before_train(self) -> None:
        """Called after any checkpoint has been loaded."""

    def after_train(self) -> None:
        """Called on success only."""

    def before_epoch(self) -> None:
        """Not called again for an epoch that a run resumes in the middle of."""

    def after_epoch(self) -> None:
        """Called after the last `after_iter` of an epoch."""

    def before_iter(self) -> None:
        """Called before the batch is fetched."""

    def after_backward(self) -> None:
        """Called once for each update, with the gradients final and unscaled, before clipping.

        They are checked afterwards, so they may not be finite here.
        """

    def after_update(self) -> None:
        """Called when the weights have changed, before `after_iter`. Not for a skipped update."""

    def after_iter(self) -> None:
        """Called with this iteration's metrics recorded."""

    def on_stream_restart(self) -> None:
        """With `max_iters`, called when a loader with no length has ended and starts again."""

    def before_checkpoint(self) -> None:
        """Called on rank 0 before any checkpoint is written."""

    def after_checkpoint(self) -> None:
        """Called after a periodic checkpoint or that of a stop. Not after that of a failure."""

    def on_finish(self) -> None:
        """Called when every hook's `after_train` has run."""

    def on_exception(self, error: BaseException) -> None:
        """Called when training fails, before `error` is raised from `train`."""

    def watches(self, progress: Progress) -> bool:
        """Say whether an iteration matters to this hook, before it begins.

        It does if the hook may read its metrics, depend on whether its update was made, or ask for
        a stop or a save, up to the next `before_iter`. Where no hook says so, the run waits neither
        for the device nor for the other ranks. The stages are called either way.

        Args:
            progress: The counters of that iteration, which may lie ahead. Use none but these.
        """
        return True

    def evaluation_scope(self) -> AbstractContextManager[object]:
        """Return a context that each `EvalHook` runs in, such as one that swaps the weights."""
        return nullcontext()

    def training_weights(self) -> Mapping[str, Any]:
        """While this hook has swapped weights, return the model's own, for a checkpoint."""
        return {}

    def has_ended_run(self, state: Any) -> bool:
        """Say whether a run in which this hook saved `state` would be stopped at once."""
        return False

    def earlier_run_files(self) -> list[Path]:
        """Return what such a hook has left in `work_dir`, to be set aside with an earlier run."""
        return []

    @property
    def class_name(self) -> str:
        """The name under which this hook's state is saved."""
        return type(self).__name__

    @property
    def checkpointable(self) -> bool:
        """Whether the hook has a `state_dict`."""
        return callable(getattr(self, "state_dict", None))


def is_users_hook(hook: Stages) -> bool:
    return not type(hook).__module__.startswith("neutral_train.")
