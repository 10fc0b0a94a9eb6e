"""What a checkpoint holds: each part of a run under its name, in the order of loading."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from neutral_train.backend import random_state
from neutral_train.backend.registry import imported_backends
from neutral_train.checkpoint.manager import Stateful
from neutral_train.engine.experiment import Experiment
from neutral_train.engine.state import RunState
from neutral_train.utils.launchers import Launch


@dataclass
class _Part:
    """A `Stateful` made of two functions. Without the second it only describes the run."""

    state_dict: Callable[[], Any]
    load_state_dict: Callable[[Any], None] = lambda state: None


def named_states(state: RunState, experiment: Experiment, launch: Launch) -> dict[str, Stateful]:
    progress, hooks, (optimizer,) = state.progress, state.hooks, state.optimizers

    def progress_with_cursor() -> dict[str, Any]:
        cursor = hooks.cursor(running_hook_is_done=True)  # A hook may be the one that saves.
        return progress.state_dict() | {"unfinished": cursor or progress.unfinished}

    def training_weights() -> dict[str, Any]:
        weights = state.model.state()
        for hook in reversed(list(hooks)):
            weights.update(hook.training_weights())
        return weights

    def load_generators(saved: dict[str, Any]) -> None:
        if not saved or saved.get("must_seed"):
            state.seeding.join_run(progress.num_iters_completed)
        if saved:
            random_state.restore(saved, imported_backends())

    job = {"ranks": launch.world_size, "job": launch.job, "attempt": launch.attempt}
    return {
        "backend": _Part(lambda: state.backend.name),
        "launch": _Part(lambda: job),
        "experiment": _Part(experiment.record),
        "hooks": hooks,
        "scheduler": _Part(  # It may be replaced.
            lambda: state.scheduler.state_dict(),
            lambda saved: state.scheduler.load_state_dict(saved),
        ),
        "data": state.stream,
        "model": _Part(training_weights, state.model.load_state),
        "optimizer": _Part(
            lambda: {"kind": optimizer.kind, **optimizer.state()}, optimizer.load_state
        ),
        "step": state.guard,
        "metrics": state.metrics,
        "progress": _Part(progress_with_cursor, progress.load_state_dict),
        "seeding": state.seeding,
        "random": _Part(lambda: random_state.capture(imported_backends()), load_generators),
        "training_flags": state.frozen,
        "evaluations": _Part(
            lambda: hooks.evaluation_owners,
            lambda saved: setattr(hooks, "evaluation_owners", saved),
        ),
    }
