"""The rule for a checkpoint that `train` finds: continue it, refuse, or set its run aside."""

import logging
import os
import weakref
from typing import Any

from neutral_train.checkpoint.experiment.changes import Record, change_of_classes, changes
from neutral_train.errors import CheckpointError
from neutral_train.storage.checkpoint_file import Checkpoint

_log = logging.getLogger("neutral_train")

_MOST_CHANGES_SHOWN = 4

# The runs whose `train` has returned in this process, by its id and the mark in their files: the
# model, if the run reached its end.
_trained_here: dict[tuple[int, str], Any] = {}


def note_as_trained(writer: str, model: Any, has_ended: bool) -> None:
    _trained_here[os.getpid(), writer] = weakref.ref(model) if has_ended else lambda: None


def was_trained_here(checkpoint: Checkpoint) -> bool:
    return (os.getpid(), checkpoint.header.writer) in _trained_here


def is_second_phase(checkpoint: Checkpoint, model: Any) -> bool:
    """Whether this very model object has trained that run to its end."""
    return _trained_here.get((os.getpid(), checkpoint.header.writer), lambda: None)() is model


def reason_to_set_aside(
    checkpoint: Checkpoint, found: list[str], is_unfinished: bool, model: Any
) -> str:
    """Return "" to continue the run. Raise if it is another experiment, and unfinished."""
    if found and is_unfinished and not is_second_phase(checkpoint, model):
        raise refusal(checkpoint, found)
    if found:
        return f"It is another experiment: {_listed(found)}."
    if was_trained_here(checkpoint) and not is_unfinished:
        return "Another Trainer of this process has finished it."
    return ""


def refusal(checkpoint: Checkpoint, found: list[str]) -> CheckpointError:
    folder, done = checkpoint.path.parent.parent, checkpoint.tree["progress"]["num_iters_completed"]
    return CheckpointError(
        f"{folder} holds another experiment, after {done} iterations: {_listed(found)}. Nothing "
        "was changed. Choose another work_dir (--work-dir); or set that run aside and start anew "
        "with auto_resume=False (--fresh); or continue it under the new settings by naming it, "
        f"as in resume_from_checkpoint={str(folder)!r} (--resume)."
    )


def report_changes(checkpoint: Checkpoint, record: Record) -> None:
    """For a checkpoint that the user has named."""
    saved = checkpoint.section("experiment") if "experiment" in checkpoint.tree else None
    if found := saved and changes(saved, record, may_be_requeued=True):
        _log.warning("Continuing under new settings: %s.", _listed(found))


def check_classes(checkpoint: Checkpoint, record: Record) -> None:
    saved = checkpoint.section("experiment") if "experiment" in checkpoint.tree else {}
    if change := change_of_classes(saved, record):
        raise CheckpointError(
            f"{checkpoint.path} was trained on other classes: {change}. Nothing was changed. To "
            "take only its weights, use nt.load_weights."
        )


def _listed(found: list[str]) -> str:
    more = len(found) - _MOST_CHANGES_SHOWN
    return "; ".join(found[:_MOST_CHANGES_SHOWN] + [f"and {more} more"] * (more > 0))
