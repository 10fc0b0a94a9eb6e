"""The base of all hooks."""

import weakref
from typing import Any

from neutral_train.engine.metric_storage import MetricStorage
from neutral_train.engine.stages import Stages
from neutral_train.engine.state import TrainerLike
from neutral_train.errors import UsageError
from neutral_train.utils.checks import type_name

__all__ = ["HookBase"]


class HookBase(Stages):
    """Code that runs at fixed points of training. Override any of the stages:

        before_train
        for each epoch:
            before_epoch
            for each batch:
                before_iter, train_one_iter (with after_backward), after_update, after_iter
            after_epoch
        after_train and on_finish, or on_exception

    The two epoch stages run only with `max_epochs`. A hook with `state_dict` and `load_state_dict`
    is saved in checkpoints. Subclasses need not call `super().__init__()`.

    Attributes:
        priority: From 1 (first) to 10. Ties keep their order of registration.

    Example:
        class StopAtLowLoss(nt.HookBase):
            def after_iter(self):
                if self.metric_storage["total_loss"].avg < 0.01:
                    self.trainer.request_stop()
    """

    @property
    def trainer(self) -> TrainerLike:
        """The Trainer that it is registered with. `trainer.run_state` holds the whole run."""
        try:
            held = self.__dict__["trainer"]
        except KeyError:
            raise AttributeError(f"This {self.class_name} is not registered yet.") from None
        return held() if type(held) is weakref.ref else held  # type: ignore[return-value]

    @trainer.setter
    def trainer(self, trainer: TrainerLike) -> None:
        vars(self)["trainer"] = trainer

    @property
    def metric_storage(self) -> MetricStorage:
        """What has been logged."""
        return self.trainer.run_state.metrics

    def log(self, iter: int | None = None, smooth: bool = True, **values: Any) -> None:
        """Record metrics: the same as `trainer.log(iter, smooth, **values)`."""
        self.trainer.log(iter, smooth, **values)

    def every_n_epochs(self, n: int) -> bool:
        """Whether this is the `n`th epoch, or a multiple. Never for 0."""
        return n > 0 and (self.trainer.run_state.progress.cur_epoch + 1) % n == 0

    def every_n_iters(self, n: int) -> bool:
        """Whether this is the run's `n`th iteration, or a multiple. Never for 0."""
        return n > 0 and (self.trainer.run_state.progress.cur_iter + 1) % n == 0

    def every_n_inner_iters(self, n: int) -> bool:
        """Whether this is the epoch's `n`th iteration, or a multiple. Never for 0."""
        return n > 0 and (self.trainer.run_state.progress.inner_iter + 1) % n == 0

    def is_last_epoch(self) -> bool:
        """Whether the run ends in this epoch."""
        return self.trainer.run_state.progress.is_last_epoch

    def is_last_iter(self) -> bool:
        """Whether the run ends with this iteration."""
        return self.trainer.run_state.progress.is_last_iter

    def is_last_inner_iter(self) -> bool:
        """Whether the epoch ends with it. Without a length, that is known from `after_iter` on."""
        return self.trainer.run_state.progress.ends_epoch


def check_hook(hook: object) -> None:
    if not isinstance(hook, HookBase):
        got = f"the class {hook.__name__} itself" if isinstance(hook, type) else type_name(hook)
        raise UsageError(f"A hook must be an instance of a HookBase subclass, not {got}.")
    if hook.priority not in range(1, 11):
        raise UsageError(
            f"{hook.class_name}.priority must be from 1 (first) to 10, not {hook.priority!r}."
        )
    if hook.checkpointable and not callable(getattr(hook, "load_state_dict", None)):
        raise UsageError(
            f"{hook.class_name} has state_dict but no load_state_dict, so it could not resume. "
            "Add load_state_dict(self, state)."
        )
