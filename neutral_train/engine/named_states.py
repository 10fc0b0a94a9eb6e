"""What a checkpoint holds: each part of a run under its name, in the order of loading."""

from typing import Any

from neutral_train.backend import random_state
from neutral_train.backend.contracts import Optimizer
from neutral_train.backend.registry import imported_backends
from neutral_train.checkpoint.layout import numbered
from neutral_train.checkpoint.manager import NamedState
from neutral_train.engine.experiment import Experiment
from neutral_train.engine.state import RunState
from neutral_train.utils.launchers import Launch


def named_states(state: RunState, experiment: Experiment, launch: Launch) -> dict[str, NamedState]:
    progress, hooks, numbers = state.progress, state.hooks, range(len(state.optimizers))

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
        "backend": NamedState(lambda: state.backend.name),
        "launch": NamedState(lambda: job),
        "experiment": NamedState(experiment.record),
        "hooks": NamedState.of(hooks, per_rank=True, may_refuse=True),
        **{numbered("scheduler", n): _scheduler(state, n) for n in numbers},
        "data": NamedState.of(state.stream, per_rank=True, may_refuse=True),
        "model": NamedState(training_weights, state.model.load_state),
        "frozen": NamedState(  # The weights that the layout takes out of "model".
            lambda: state.frozen.left_out(training_weights()), state.frozen.load_left_out
        ),
        **{numbered("optimizer", n): _optimizer(state.optimizers[n]) for n in numbers},
        "step": NamedState.of(state.guard),  # The loss scale and the skipped updates.
        "metrics": NamedState.of(state.metrics, per_rank=True),
        "progress": NamedState(progress_with_cursor, progress.load_state_dict, per_rank=True),
        "seeding": NamedState.of(state.seeding, per_rank=True),
        "random": NamedState(
            lambda: random_state.capture(imported_backends()), load_generators, per_rank=True
        ),
        "training_flags": NamedState.of(state.frozen),
        "evaluations": NamedState(
            lambda: hooks.evaluation_owners,
            lambda saved: setattr(hooks, "evaluation_owners", saved),
        ),
    }


def _scheduler(state: RunState, number: int) -> NamedState:
    return NamedState(  # Looked up each time, as the user may replace it.
        lambda: state.schedulers[number].state_dict(),
        lambda saved: state.schedulers[number].load_state_dict(saved),
        may_refuse=True,
    )


def _optimizer(optimizer: Optimizer) -> NamedState:
    return NamedState(lambda: {"kind": optimizer.kind, **optimizer.state()}, optimizer.load_state)
