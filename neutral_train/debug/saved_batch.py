"""A batch in a file of its own."""

from pathlib import Path
from typing import Any

from neutral_train.debug.model_probe import tree_to_numpy
from neutral_train.storage import container
from neutral_train.utils.files import StrPath

_HINT = "Look for work_dir/nonfinite/*/batch.safetensors."
_FORMAT = container.Format("neutral_train.batch", 1, "a saved batch", _HINT)


def save_batch(batch: Any, path: Path) -> None:
    container.write(_FORMAT, path, {"batch": container.plain(tree_to_numpy(batch))})


def load_batch(path: StrPath) -> Any:
    """Read the batch that the Trainer saved when a step gave NaN or infinity.

    Args:
        path: The file, such as "work_dir/nonfinite/iter_0/batch.safetensors".

    Returns:
        The batch, as NumPy arrays in dicts, lists and tuples. Dataclasses come back as dicts, and
        other objects as their `repr`.

    Raises:
        DataError: The file is missing, damaged, or no saved batch.
    """
    return container.read(_FORMAT, path)["batch"]
