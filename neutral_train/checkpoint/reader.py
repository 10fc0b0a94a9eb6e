"""Reads a checkpoint without a Trainer, and without any framework."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from numpy.typing import NDArray

from neutral_train.backend.values import widen_bfloat16
from neutral_train.checkpoint.folder import read_file_or_run
from neutral_train.utils.files import StrPath


@dataclass(frozen=True)
class SavedRun:
    """What `read_checkpoint` returns. All arrays are NumPy's, with bfloat16 widened to float32.

    Args:
        path: The file that was read.
        backend: The one that wrote it, such as "torch".
        num_epochs_completed: Whole passes over the data.
        num_iters_completed: Batches trained on.
        weights: The model's parameters and buffers, by name.
        hooks: Each hook's state, under its class's name.
        left_out: The frozen weights that `checkpoint_frozen=False` has kept out of `weights`.
    """

    path: Path
    backend: str
    num_epochs_completed: int
    num_iters_completed: int
    weights: dict[str, NDArray[Any]] = field(repr=False)
    hooks: dict[str, Any] = field(repr=False)
    left_out: list[str] = field(repr=False)


def read_checkpoint(path: StrPath) -> SavedRun:
    """Read a checkpoint and verify its checksum. No framework need be installed.

    Args:
        path: A checkpoint file, or a run's folder for its newest good one.

    Raises:
        CheckpointError: There is none, or it is damaged or from a later release.

    Example:
        >>> run = read_checkpoint("work_dir")  # doctest: +SKIP
        >>> run.num_epochs_completed, run.weights["fc.bias"].shape  # doctest: +SKIP
        (3, (10,))
    """
    checkpoint = read_file_or_run(Path(path))
    progress = checkpoint.tree["progress"]
    return SavedRun(
        checkpoint.path,
        checkpoint.tree["backend"],
        progress["num_epochs_completed"],
        progress["num_iters_completed"],
        widen_bfloat16(checkpoint.section("model")),
        widen_bfloat16(checkpoint.section("hooks")),
        list(checkpoint.tree.get("frozen") or ()),
    )
