"""One call of `train`: what comes before the loop, and after its end or failure."""

import logging
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import TYPE_CHECKING

from neutral_train._files import StrPath, remove_partial_writes
from neutral_train._signals import StopSignals
from neutral_train._sinks.console import run_log
from neutral_train.checkpoint._lock import exclusive
from neutral_train.distributed._world import alone, place
from neutral_train.engine._placement import Placement
from neutral_train.errors import TrainingInterrupted

if TYPE_CHECKING:
    from neutral_train.trainer import Trainer

_log = logging.getLogger("neutral_train")


def run_training(
    trainer: "Trainer", resume_from_checkpoint: StrPath | None, auto_resume: bool
) -> None:
    trainer._is_training = True
    try:
        signals, work_dir = StopSignals(trainer.request_stop), Path(trainer.work_dir)
        with _among_ranks(trainer, work_dir), signals.installed():
            _prepare(trainer, resume_from_checkpoint, auto_resume)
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
        ranks.exchange(None, "the call of train()")  # No log is opened in another run's folder.
        scopes.enter_context(run_log(work_dir, ranks.rank))
        yield


def _prepare(trainer: "Trainer", path: StrPath | None, auto_resume: bool) -> None:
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
    if trainer.start_iter == 0:
        trainer._seeding.start_run()
    trainer._model.start_training()
    trainer._placement = Placement.for_model(trainer._backend.arrays, trainer._model)
    trainer._step.start(trainer._model.statistics())
    if trainer._precision.notice:
        _log.warning(trainer._precision.notice)
    trainer.lr_scheduler._write(force=trainer._optimizer.rates.attached_scheduler() is not None)
    trainer._hooks.start()
    if trainer._progress.is_finished:
        _log.info(
            "This run is already finished. To go on, raise its limit. For a new run, choose "
            "another work_dir."
        )


def _run(trainer: "Trainer", signals: StopSignals) -> None:
    trainer._holds_a_run = True
    try:
        trainer._loop.start(signals, trainer._optimizer.rates)
        trainer._hooks.call("before_train")
        trainer._checkpointer.check_hooks_can_be_saved()
        trainer._loop.run(trainer.train_one_iter, trainer._step, trainer._optimizer.rates)
        signals.raise_if_received()
        trainer._hooks.call("after_train")
        trainer._hooks.call("_after_everything")
        trainer._loop.after_hooks()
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


def _explain(trainer: "Trainer", error: BaseException) -> None:
    batches, trainer._step.failed_batches = trainer._step.failed_batches, []
    if batches and isinstance(error, Exception):
        from neutral_train.debug._post_mortem import explain

        explain(trainer, error, batches)
