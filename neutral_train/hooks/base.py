"""The base of all hooks."""

from collections.abc import Mapping
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import TYPE_CHECKING, Any

from neutral_train.engine.metric_storage import MetricStorage

if TYPE_CHECKING:
    from neutral_train.trainer import Trainer

__all__ = ["HookBase"]


class HookBase:
    """Code that runs at fixed points of training. Override any of the stages:

        before_train
        for each epoch:
            before_epoch
            for each batch:
                before_iter, train_one_iter (with after_backward), after_iter
            after_epoch
        after_train, or on_exception

    The two epoch stages run only with `max_epochs`. Hooks run by `priority`, from 1 (first) to 10;
    ties keep their order of registration. A hook with `state_dict` and `load_state_dict` is saved
    in checkpoints. Subclasses need not call `super().__init__()`.
    """

    priority: int = 5
    trainer: "Trainer"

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

    def after_iter(self) -> None:
        """Called with this iteration's metrics recorded."""

    def on_exception(self, error: BaseException) -> None:
        """Called when training fails, before `error` is raised from `train`."""

    def _after_restart(self) -> None:
        """With `max_iters`, a stream with no length has ended and is about to start again."""

    def _after_update(self) -> None:
        """The weights have changed, and no other stage has seen them yet."""

    def _after_boundary(self) -> None:
        """Every hook has seen this update, and its epoch's end if it has one."""

    def _after_failure(self) -> None:
        """The run has failed, and stands at its last update."""

    def _after_everything(self) -> None:
        """Every hook's `after_train` has run."""

    def _evaluation_scope(self) -> AbstractContextManager[object]:
        return nullcontext()

    def _weights_set_aside(self) -> Mapping[str, Any]:
        """Return the training weights, while the model holds others."""
        return {}

    def _before_save(self) -> None:
        """A checkpoint is about to be written."""

    def _has_ended_run(self, saved: Any) -> bool:
        """Whether a run that left this state would be stopped at once."""
        return False

    def _files_of_run(self) -> list[Path]:
        """Return the files that an earlier run's hook of this kind has left in `work_dir`."""
        return []

    @property
    def _is_users(self) -> bool:
        return not type(self).__module__.startswith("neutral_train.")

    @property
    def metric_storage(self) -> MetricStorage:
        return self.trainer.metric_storage

    @property
    def class_name(self) -> str:
        return type(self).__name__

    @property
    def checkpointable(self) -> bool:
        return callable(getattr(self, "state_dict", None))

    def log(self, iter: int | None = None, smooth: bool = True, **values: Any) -> None:
        self.trainer.log(iter, smooth, **values)

    def every_n_epochs(self, n: int) -> bool:
        return n > 0 and (self.trainer.cur_epoch + 1) % n == 0

    def every_n_iters(self, n: int) -> bool:
        return n > 0 and (self.trainer.cur_iter + 1) % n == 0

    def every_n_inner_iters(self, n: int) -> bool:
        return n > 0 and (self.trainer.inner_iter + 1) % n == 0

    def is_last_epoch(self) -> bool:
        return self.trainer._progress.is_last_epoch

    def is_last_iter(self) -> bool:
        return self.trainer._progress.is_last_iter

    def is_last_inner_iter(self) -> bool:
        """For a stream with no length this is known from `after_iter` on, with `max_epochs`."""
        return self.trainer._progress.ends_epoch
