"""A batch in a file of its own: safetensors, with its structure as JSON."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from neutral_train._files import StrPath, atomic_write
from neutral_train._nested import children
from neutral_train.checkpoint import _file, _tree
from neutral_train.debug._look import on_host
from neutral_train.errors import DataError

FORMAT, VERSION = "neutral_train.batch", 1


def save_batch(batch: Any, path: Path) -> None:
    from safetensors.numpy import save_file

    tree, arrays = _tree.split({"batch": _plain(on_host(batch))})
    metadata = {"format": FORMAT, "format_version": str(VERSION), "state": json.dumps(tree)}
    metadata["crc32"] = _file.checksum(metadata, arrays)
    with atomic_write(path) as partial:
        save_file(arrays, partial, metadata)


def _plain(node: Any) -> Any:
    """The user's own classes cannot be stored without pickle."""
    pairs = children(node)
    if pairs is None:
        if isinstance(node, np.ndarray):
            return node if node.dtype.kind in "biufc" else _plain(node.tolist())
        is_storable = node is None or isinstance(node, (bool, int, float, str, bytes, np.number))
        return node if is_storable else repr(node)
    if isinstance(node, (list, tuple)):
        return (tuple if isinstance(node, tuple) else list)(_plain(child) for _, child in pairs)
    return {key: _plain(child) for key, child in pairs}


def load_batch(path: StrPath) -> Any:
    """Read the batch that a failed run saved, as NumPy arrays in dicts, lists and tuples."""
    from safetensors import SafetensorError, safe_open

    try:
        with safe_open(path, framework="numpy") as file:
            metadata: Mapping[str, str] = file.metadata() or {}
            arrays = {key: file.get_tensor(key) for key in file.keys()}  # noqa: SIM118
    except (OSError, SafetensorError, TypeError, ValueError) as error:
        raise DataError(f"Cannot read a batch from {path}: {error}.") from error
    if metadata.get("format") != FORMAT:
        raise DataError(
            f"{path} is no saved batch. Look for work_dir/nonfinite/*/batch.safetensors."
        )
    if metadata.get("format_version") != str(VERSION):
        raise DataError(f"{path} has another format version than {VERSION}. Upgrade neutral_train.")
    if metadata.get("crc32") != _file.checksum(metadata, arrays):
        raise DataError(f"{path} is damaged: its checksum does not match.")
    return _tree.join(json.loads(metadata["state"]), arrays)["batch"]
