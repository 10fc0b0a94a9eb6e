"""One call of `train`: what comes before the loop, and after its end or failure."""

import logging
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import TYPE_CHECKING

from neutral_train.checkpoint import superseded
from neutral_train.checkpoint.lock import exclusive
from neutral_train.checkpoint.resume_rule import note_as_trained
from neutral_train.distributed.connection import alone, place
from neutral_train.engine.placement import Placement
from neutral_train.engine.schedule_unit import check_length, counts_epochs
from neutral_train.engine.signals import StopSignals
from neutral_train.engine.stream import length_of
from neutral_train.errors import TrainingInterrupted, UsageError
from neutral_train.loggers import jsonl
from neutral_train.loggers.console import run_log
from neutral_train.schedules import Constant
from neutral_train.utils.files import StrPath, remove_partial_writes

if TYPE_CHECKING:
    from neutral_train.trainer import Trainer

_log = logging.getLogger("neutral_train")


def run_training(
    trainer: "Trainer", resume_from_checkpoint: StrPath | None, auto_resume: bool
) -> None:
    trainer._is_training = True
    try:
        signals = StopSignals(trainer.request_stop, trainer._loop.can_be_cut_short)
        experiment = trainer._checkpointer.experiment
        with _among_ranks(trainer, Path(trainer.work_dir)), signals.installed():
            _load(trainer, resume_from_checkpoint, auto_resume)
            with experiment.watching_for_changes(), trainer._model.run_scope():
                _prepare(trainer)
                _run(trainer, signals)
    finally:
        trainer._is_training = False
        trainer._loop.end_run()
        trainer._optimizer.rates.hand_back()


@contextmanager
def _among_ranks(trainer: "Trainer", work_dir: Path) -> Iterator[None]:
    ranks = trainer._ranks
    with ExitStack() as scopes:
        if ranks.world_size == 1 and place().world_size > 1:  # It was built inside `alone`.
            scopes.enter_context(alone())
        scopes.enter_context(ranks.failing_together())
        if ranks.rank == 0:
            scopes.enter_context(exclusive(work_dir))
            superseded.finish(work_dir)
        ranks.exchange(None, "the call of train()")  # No log is opened in another run's folder.
        scopes.enter_context(run_log(work_dir, ranks.rank))
        yield


def _load(trainer: "Trainer", path: StrPath | None, auto_resume: bool) -> None:
    for folder in (trainer.work_dir, trainer.ckpt_dir) if trainer._ranks.rank == 0 else ():
        remove_partial_writes(Path(folder))
    trainer._checkpointer.folder(rescan=True)
    auto_resume = auto_resume and not trainer._holds_a_run
    if (path is not None or not auto_resume) and trainer._checkpointer.was_restarted():
        path, auto_resume = None, True  # The arguments were meant for the first attempt.
    trainer._checkpointer.is_starting = True
    try:
        trainer.load_checkpoint(path, auto_resume)
    finally:
        trainer._checkpointer.is_starting = False
    trainer.start_iter = trainer._progress.num_iters_completed


def _prepare(trainer: "Trainer") -> None:
    if trainer.start_iter == 0:
        trainer._seeding.start_run()
        _check_schedule(trainer)
    trainer._checkpointer.switches.start_training()
    has_targets = trainer._step.objective.loss_fn is not None
    trainer._placement = Placement.for_model(trainer._backend.arrays, trainer._model, has_targets)
    trainer._step.start(trainer._model.statistics())
    trainer._set_aside_to = _set_earlier_run_aside(trainer) if trainer._ranks.rank == 0 else None
    trainer._checkpointer.note_started()
    if trainer._precision.notice:
        _log.warning(trainer._precision.notice)
    scheduler = trainer.lr_scheduler
    scheduler._write(force=trainer._optimizer.rates.attached_scheduler() is not None)
    if scheduler._chooses_unit and not isinstance(scheduler.torch_scheduler, Constant | None):
        unit = "epoch" if scheduler.by_epoch else "update"
        _log.info("The schedule moves after each %s. To choose, pass by_epoch.", unit)
    trainer._hooks.start()
    if trainer._progress.is_finished and not trainer._loop.has_hooks_to_run:
        _log.info(
            "Nothing was trained: this run had already finished, after %d iterations. To go on, "
            "raise its limit. To train it anew, pass auto_resume=False (--fresh).",
            trainer.start_iter,
        )


def _check_schedule(trainer: "Trainer") -> None:
    scheduler, progress = trainer.lr_scheduler, trainer._progress
    schedule = scheduler._wrapped_schedule()
    if scheduler._chooses_unit:  # The limit may have been changed since.
        scheduler._start_in_unit(counts_epochs(schedule, progress))
    whole_len = length_of(trainer.data_loader)
    check_length(schedule, scheduler.by_epoch, scheduler._chooses_unit, progress, whole_len)


def _set_earlier_run_aside(trainer: "Trainer") -> Path | None:
    """Move away all that this run could overwrite, and that is not its own past."""
    saver, work_dir = trainer._checkpointer, Path(trainer.work_dir)
    files, folder = saver.strangers(), saver.folder()
    is_whole_run = not saver.holds_the_folder or (files and files == list(folder.of_the_run()))
    if is_whole_run:
        files += folder.unreadable()
        if files or (work_dir / jsonl.FILE_NAME).exists():
            files += {file: None for hook in trainer._hooks for file in hook._files_of_run()}
            files += work_dir.glob("nonfinite")
    if not files:
        return None
    target = superseded.set_aside(work_dir, files)
    saver.folder(rescan=True)
    what = "The earlier run has" if is_whole_run else "The later checkpoints have"
    _log.info("%s moved to %s. %s", what, target, saver.reason_to_set_aside)
    return target


def _run(trainer: "Trainer", signals: StopSignals) -> None:
    trainer._holds_a_run = True
    try:
        trainer._loop.start(signals, trainer._optimizer.rates)
        trainer._hooks.call("before_train")
        trainer._checkpointer.check_hooks_can_be_saved()
        trainer._loop.rewinder.start(trainer._checkpointer.switches)
        rates = trainer._optimizer.rates
        trainer._loop.run(_checked_step(trainer), trainer._step, rates, trainer._has_own_step)
        signals.raise_if_received()
        trainer._hooks.call("after_train")
        trainer._hooks.call("_after_everything")
        trainer._loop.after_hooks()
        hooks, progress = trainer._hooks, trainer._progress
        has_ended = progress.is_finished or hooks.has_ended_run(hooks.state_dict())
        note_as_trained(trainer._checkpointer.writer, trainer.model, has_ended)
    except BaseException as error:
        if isinstance(error, TrainingInterrupted):
            done = trainer._progress.num_iters_completed
            _log.info("Stopped after %d iterations. Run it again to continue.", done)
        _explain(trainer, error)
        trainer._loop.after_failure()
        trainer._hooks.report(error)
        # After a failure, this run's newest checkpoint is a safer start than its memory.
        has_one = trainer._checkpointer.wrote_the_newest
        trainer._holds_a_run = trainer._progress.is_finished or not has_one
        raise


def _checked_step(trainer: "Trainer") -> Callable[[], None]:
    """Refuse settings of the Trainer's own step, where the user's never calls that one."""
    step, method = trainer._step, trainer.train_one_iter
    settings = {"clip_grad_norm": step.clipping.norm, "clip_grad_value": step.clipping.value}
    given = [
        name for name, on in (settings | {"enable_amp": trainer._precision.low_type}).items() if on
    ]
    calls_base = "train_one_iter" in getattr(getattr(method, "__code__", None), "co_names", ())
    if not given or not trainer._has_own_step or calls_base:
        return method

    def checked() -> None:
        method()
        if not step.has_ever_run:
            raise UsageError(
                f"{' and '.join(given)} would have no effect, because your train_one_iter replaces "
                "the step that it belongs to. Leave it out, and do that in your own step."
            )

    return checked


def _explain(trainer: "Trainer", error: BaseException) -> None:
    batches, trainer._step.failed_batches = trainer._step.failed_batches, []
    if batches and isinstance(error, Exception):
        from neutral_train.debug.post_mortem import explain

        explain(trainer, error, batches)
