"""A learning-rate range test that leaves the Trainer as it was."""

import inspect
import logging
import math
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial

import numpy as np

from neutral_train.backend import random_state
from neutral_train.backend.patching import attribute
from neutral_train.backend.registry import backend_of, imported_backends
from neutral_train.data.loader_state import seed_all
from neutral_train.debug.range_test import RangeTest, has_diverged
from neutral_train.debug.undo import undone
from neutral_train.distributed.connection import alone
from neutral_train.engine.hook_list import HookList
from neutral_train.engine.metric_storage import MetricStorage
from neutral_train.engine.objective import TOTAL_LOSS
from neutral_train.engine.state import Phase, RunState, TrainerLike
from neutral_train.errors import NonFiniteError, UsageError
from neutral_train.utils.checks import BadArgument, check_int, check_number, type_name

_WRITING = ("log_image", "save_checkpoint", "save_best_checkpoint", "prune_checkpoints")


def find_lr(
    trainer: TrainerLike, *, min_lr: float = 1e-7, max_lr: float = 10.0, num_updates: int = 100
) -> RangeTest:
    """Train at a rate that grows with each update until the loss diverges, then undo it all.

    It runs the Trainer's own step, without hooks or schedule. The rates are those of the first
    parameter group; the other groups and optimizers keep their ratios to it.

    Args:
        trainer: Before or after its `train`, on one process.
        min_lr, max_lr: The first and the last rate.
        num_updates: How many rates to try, evenly spaced on a logarithmic scale.

    Example:
        model, batches = nn.Linear(4, 2), [(np.random.rand(8, 4), np.random.rand(8, 2))]
        trainer = nt.Trainer(model, nt.optim.Adam(), None, batches, max_epochs=1, loss_fn="mse")
        print(nt.debug.find_lr(trainer))
    """
    if not hasattr(trainer, "run_state"):
        raise UsageError(f"find_lr needs a Trainer, not {type_name(trainer)}.")
    if not 0 < check_number("min_lr", min_lr) < check_number("max_lr", max_lr):
        raise BadArgument(f"min_lr must lie between 0 and max_lr, not at {min_lr:g}.", "min_lr")
    rates = np.geomspace(min_lr, max_lr, check_int("num_updates", num_updates, 10)).tolist()
    state = trainer.run_state
    if state.phase is not Phase.IDLE:
        raise UsageError("find_lr cannot run inside train(). Call it before.")
    if state.strategy.world_size > 1:
        raise UsageError(
            "find_lr runs on one process. Run the script without its launcher, with accumulate "
            f"{state.strategy.world_size} times as large to keep the samples of an update."
        )
    is_cancelled, is_running = threading.Event(), threading.Lock()

    def sweep() -> RangeTest:
        with is_running, _trial_run(trainer) as step:
            return _sweep(trainer, step, rates, is_cancelled)

    work: Callable[[], RangeTest] = sweep
    for backend in {state.backend, backend_of(state.stream.loader) or state.backend}:
        work = partial(backend.arrays.with_own_rng, work)
    try:
        with alone():
            return work()
    finally:  # After Ctrl-C, a sweep on another thread must end and be undone before we return.
        is_cancelled.set()
        with is_running:
            pass


@contextmanager
def _trial_run(trainer: TrainerLike) -> Iterator[Callable[[], None]]:
    """Yield the Trainer's step. Nothing that it does lasts, or is logged."""
    state = trainer.run_state
    methods = [method for kind in type(trainer).__mro__ for method in vars(kind).values()]
    replaced = (state.stream, state.hooks, state.metrics, state.loggers, state.arguments)
    with ExitStack() as scopes:
        scopes.enter_context(random_state.preserved(imported_backends()))
        stream = scopes.enter_context(state.stream.borrowed())
        roots = [trainer, *filter(inspect.isfunction, methods)]
        scopes.enter_context(undone(roots, leave_out=(*replaced, state.stream.loader)))
        scopes.enter_context(attribute(logging.getLogger("neutral_train"), "disabled", True))
        scopes.enter_context(state.model.run_scope())
        state.stream, state.hooks, state.metrics = stream, HookList(), MetricStorage()
        vars(trainer).update(dict.fromkeys(_WRITING, lambda *args, **kwargs: None))
        seed_all(state.seeding.seed or 0)
        state.frozen.start_training()
        state.phase = Phase.STEP
        scopes.callback(lambda: [each.zero_gradients() for each in state.optimizers])
        yield trainer.trial_step()


def _sweep(
    trainer: TrainerLike, step: Callable[[], None], rates: list[float], stop: threading.Event
) -> RangeTest:
    state, ratios, losses = trainer.run_state, _ratios(trainer), list[float]()
    while len(losses) < len(rates) and not (has_diverged(losses) or stop.is_set()):
        rate, num_skipped = rates[len(losses)], state.guard.num_skipped
        for optimizer, own in zip(state.optimizers, ratios, strict=True):
            optimizer.rates.set_rates([rate * ratio for ratio in own])
        if not any(any(optimizer.rates.get_rates()) for optimizer in state.optimizers):
            raise UsageError("This optimizer chooses its own step size: it has no rate to find.")
        try:
            loss = _loss_of_an_update(state, step)
        except NonFiniteError:
            if len(losses) < 5:  # Such small rates are not the cause.
                raise
            losses.append(math.nan)
        else:
            if state.guard.num_skipped == num_skipped:  # float16 skips while it finds its scale.
                losses.append(loss)
    return RangeTest(rates[: len(losses)], losses)


def _ratios(trainer: TrainerLike) -> list[list[float]]:
    """Of the rates before any schedule, since a warmup may start them all at 0."""
    given = trainer.lr_scheduler
    bases = [each._clock.base_rates for each in (given if isinstance(given, list) else [given])]
    first = next((rate for base in bases for rate in base if rate), None)
    return [[rate / first if first else 1.0 for rate in base] for base in bases]


def _loss_of_an_update(state: RunState, step: Callable[[], None]) -> float:
    progress, losses = state.progress, []
    while True:
        progress.begin_iter()
        state.seeding.begin_iter(progress.cur_iter)
        state.metrics.clear()
        num_skipped = state.guard.num_skipped
        step()
        progress.complete_iter()
        losses += [state.metrics[n].latest for n in (TOTAL_LOSS, "loss") if n in state.metrics][:1]
        if progress.ends_window and (losses or state.guard.num_skipped > num_skipped):
            return float(np.mean(losses or math.nan))
        if progress.ends_window:
            raise UsageError(
                "find_lr cannot see the loss of your train_one_iter. Pass it to "
                "self.backward(loss), or log it with self.log(loss=...)."
            )
