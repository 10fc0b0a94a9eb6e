"""One call of `train`: what comes before the loop, and after its end or failure."""

import logging
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext, suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from time import monotonic

from neutral_train.backend.patching import attribute
from neutral_train.checkpoint import superseded
from neutral_train.checkpoint.lock import exclusive
from neutral_train.checkpoint.manager import CheckpointManager
from neutral_train.checkpoint.resume_rule import note_as_trained
from neutral_train.distributed.connection import alone, place
from neutral_train.engine.experiment import Experiment
from neutral_train.engine.loop import Loop
from neutral_train.engine.resume import Resumer
from neutral_train.engine.saving import Saver
from neutral_train.engine.scheduler_setup import start_schedules
from neutral_train.engine.signals import StopSignals, StopTimeout, is_notebook_interrupt
from neutral_train.engine.state import Phase, RunState, TrainerLike
from neutral_train.engine.step import TrainStep
from neutral_train.engine.window import SeenBatch
from neutral_train.errors import TrainingInterrupted, UsageError
from neutral_train.loggers import jsonl
from neutral_train.loggers.console import run_log
from neutral_train.storage import nested_state
from neutral_train.utils.files import StrPath, remove_partial_writes

_log = logging.getLogger("neutral_train")


@dataclass
class Run:
    trainer: TrainerLike
    state: RunState
    step: TrainStep
    manager: CheckpointManager
    saver: Saver
    resumer: Resumer
    experiment: Experiment
    explain: Callable[[RunState, Exception, list[SeenBatch]], None]

    def __post_init__(self) -> None:
        self.signals = StopSignals(
            self.trainer.request_stop, partial(_can_be_cut_short, self.state)
        )

    def __call__(self, checkpoint: StrPath | None, auto_resume: bool) -> None:
        state = self.state
        state.phase, self._deadline = Phase.LOADING, monotonic() + state.max_time
        try:
            with self._among_ranks(), self.signals.installed():
                self._load(checkpoint, auto_resume)
                with self.experiment.watching_for_changes(), state.model.run_scope():
                    self._prepare()
                    self._train()
        except TrainingInterrupted as stop:
            if not is_notebook_interrupt(stop.signal_number):
                raise
        finally:
            state.phase, state.stop_requested, state.hooks.running = Phase.IDLE, False, None
            state.stream.release()
            state.seeding.end_run()
            for optimizer in state.optimizers:
                optimizer.rates.hand_back()

    @contextmanager
    def _among_ranks(self) -> Iterator[None]:
        strategy, folder = self.state.strategy, self.state.work_dir
        work_dir = None if folder is None else Path(folder)
        with ExitStack() as scopes:
            if strategy.world_size == 1 and place().world_size > 1:  # It was built inside `alone`.
                scopes.enter_context(alone())
            scopes.enter_context(strategy.communicator.failing_together())
            if strategy.rank == 0 and work_dir is not None:
                scopes.enter_context(exclusive(work_dir))
                superseded.finish(work_dir)
            strategy.all_gather(None, "the call of train()")  # No log opens in a folder in use.
            scopes.enter_context(run_log(work_dir, strategy.rank))
            yield

    def _load(self, path: StrPath | None, auto_resume: bool) -> None:
        state = self.state
        for folder in (state.work_dir, self.trainer.ckpt_dir) if state.strategy.rank == 0 else ():
            if folder is not None:
                remove_partial_writes(Path(folder))
        self.manager.folder(rescan=True)
        auto_resume = auto_resume and not self.resumer.is_in_memory
        if (path is not None or not auto_resume) and self.resumer.was_requeued():
            path, auto_resume = None, True  # The arguments were meant for the first attempt.
        try:
            self.trainer.load_checkpoint(path, auto_resume)
        except StopTimeout:  # Say, the dataset hung while the record was taken.
            self.signals.raise_if_received()
        state.phase, state.start_iter = Phase.BETWEEN_UPDATES, state.progress.num_iters_completed

    def _prepare(self) -> None:
        state = self.state
        if state.start_iter == 0:
            state.seeding.start_run()
        start_schedules(state)
        state.frozen.start_training()
        state.strategy.start()
        self.step.start(self.experiment.own_methods().keys())
        state.superseded_dir = self._set_earlier_run_aside() if state.strategy.rank == 0 else None
        self.manager.take_the_folder()
        self.resumer.is_in_memory, self.resumer.reason_to_set_aside = True, ""
        if state.objective.precision.notice:
            _log.warning(state.objective.precision.notice)
        state.hooks.start()
        if state.progress.is_finished and state.progress.unfinished is None:
            _log.info(
                "Nothing was trained: this run had already finished, after %d iterations. To go "
                "on, raise its limit. To train it anew, pass auto_resume=False (--fresh).",
                state.start_iter,
            )

    def _set_earlier_run_aside(self) -> Path | None:
        """Move away all that this run could overwrite, and that is not its own past."""
        if self.state.work_dir is None:
            return None
        manager, work_dir = self.manager, Path(self.state.work_dir)
        files, folder = manager.foreign_files(), manager.folder()
        is_entire_run = not manager.owns_the_folder or (
            files and files == list(folder.of_the_run())
        )
        reason = self.resumer.reason_to_set_aside
        if is_entire_run:
            files += folder.unreadable()
            reason = reason if files else "It had saved no checkpoint to continue from."
            if files or (work_dir / jsonl.FILE_NAME).exists():
                files += {f: None for hook in self.state.hooks for f in hook.earlier_run_files()}
                files += work_dir.glob("nonfinite")
        if not files:
            return None
        target = superseded.set_aside(work_dir, files)
        manager.folder(rescan=True)
        what = "The earlier run has" if is_entire_run else "The later checkpoints have"
        _log.info("%s moved to %s. %s", what, target, reason)
        return target

    def _train(self) -> None:
        state, hooks = self.state, self.state.hooks
        try:
            _check_ranks_agree(state)
            hooks.call("before_train")
            nested_state.split({"hooks": hooks.state_dict()})  # Better to fail now than hours in.
            loop = Loop(state, self.step, self.saver, self.signals)
            with self._noting_batches():
                loop.run(self._checked_step(), self._deadline)
            self.signals.raise_if_received()
            hooks.call("after_train")
            hooks.call("on_finish")
            loop.vote("the end of train()")
            state.strategy.all_gather(None, "the return from train()")  # Every file is written.
            note_as_trained(self.manager.writer, state.model.native, state.has_ended)
        except BaseException as error:
            self._report(error)
            raise

    def _report(self, error: BaseException) -> None:
        state, batches = self.state, self.step.failed_batches
        state.phase, self.step.failed_batches = Phase.FAILED, []
        if isinstance(error, TrainingInterrupted):
            done = state.progress.num_iters_completed
            _log.info("Stopped after %d iterations. %s", done, state.how_to_continue)
        if batches and isinstance(error, Exception):
            self.explain(state, error, batches)
        with suppress(Exception):
            self.saver.write_leftovers()
        state.hooks.report(error)
        # After a failure, this run's newest checkpoint is a safer start than its memory.
        self.resumer.is_in_memory = state.progress.is_finished or not self.manager.newest_is_own

    def _noting_batches(self) -> AbstractContextManager[None]:
        """A batch weighs what it does after the user's `next_batch`, which may mask labels."""
        if (own := self.experiment.own_methods().get("next_batch")) is None:
            return nullcontext()
        return attribute(
            self.trainer, "next_batch", lambda *a, **k: self.step.note_batch(own(*a, **k))
        )

    def _checked_step(self) -> Callable[[], None]:
        """Refuse settings that belong to the step's pieces, where the user's step uses none."""
        state, method = self.state, self.trainer.train_one_iter
        settings = {
            "clip_grad_norm": state.clip_grad_norm,
            "clip_grad_value": state.clip_grad_value,
            "enable_amp": state.objective.precision.low_type,
        }
        given = [name for name, value in settings.items() if value]
        names = set(getattr(getattr(method, "__code__", None), "co_names", ()))
        # A step that names the pieces may use them only from a later iteration on.
        if not given or "train_one_iter" in names or {"forward_scope", "update"} <= names:
            return method

        def checked() -> None:
            method()
            if not self.step.has_ever_run:
                raise UsageError(
                    f"{' and '.join(given)} would have no effect, because your train_one_iter "
                    "does not use self.forward_scope(), self.backward(loss) and self.update(). "
                    "Use them, or leave it out."
                )

        return checked


def _can_be_cut_short(state: RunState, by_signal: bool) -> bool:
    """Whether the run is in work that a resume would simply do again."""
    is_repeatable = state.is_evaluating or state.phase is Phase.LOADING
    return state.stream.is_fetching or (by_signal and is_repeatable)


def _check_ranks_agree(state: RunState) -> None:
    progress = state.progress
    own = {
        "max_epochs": progress.max_epochs,
        "max_updates": progress.max_updates,
        "max_iters": progress.max_iters,
        "accumulate": progress.accumulate,
        "the iteration to start from": progress.num_iters_completed,
    }
    plans = state.strategy.all_gather(own, "the start of train()")
    for name in own:
        if len(set(values := [plan[name] for plan in plans])) > 1:
            raise UsageError(f"The ranks disagree on {name}: {values}. Give all the same.")
