"""A batch in a file of its own."""

from pathlib import Path
from typing import Any

from neutral_train._files import StrPath
from neutral_train.checkpoint import _container
from neutral_train.debug._look import on_host

_HINT = "Look for work_dir/nonfinite/*/batch.safetensors."
_FORMAT = _container.Format("neutral_train.batch", 1, "a saved batch", _HINT)


def save_batch(batch: Any, path: Path) -> None:
    _container.write(_FORMAT, path, {"batch": _container.plain(on_host(batch))})


def load_batch(path: StrPath) -> Any:
    """Read the batch that a failed run saved, as NumPy arrays in dicts, lists and tuples."""
    return _container.read(_FORMAT, path)["batch"]
