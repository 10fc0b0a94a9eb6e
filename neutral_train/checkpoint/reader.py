"""Reads a checkpoint without a Trainer, and without any framework."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from numpy.typing import NDArray

from neutral_train.checkpoint.folder import read_file_or_run
from neutral_train.utils.files import StrPath


@dataclass(frozen=True)
class SavedRun:
    """`hooks` holds each hook's state under its class's name. All arrays are NumPy's."""

    path: Path
    backend: str
    num_epochs_completed: int
    num_iters_completed: int
    weights: dict[str, NDArray[Any]] = field(repr=False)
    hooks: dict[str, Any] = field(repr=False)


def read_checkpoint(path: StrPath) -> SavedRun:
    """Read a checkpoint file, or the newest good one in a run's folder."""
    checkpoint = read_file_or_run(Path(path))
    progress = checkpoint.tree["progress"]
    return SavedRun(
        checkpoint.path,
        checkpoint.tree["backend"],
        progress["num_epochs_completed"],
        progress["num_iters_completed"],
        checkpoint.section("model"),
        checkpoint.section("hooks"),
    )
