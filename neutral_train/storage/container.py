"""Nested values in one safetensors file with a format, a version and a checksum. No pickle."""

import hashlib
import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from neutral_train.errors import CheckpointError, DataError
from neutral_train.storage import checkpoint_file, nested_state
from neutral_train.storage.checkpoint_file import Format as Format
from neutral_train.utils.files import StrPath
from neutral_train.utils.nested import children


def plain(node: Any) -> Any:
    """Dataclasses become dicts. The user's other classes cannot be stored without pickle."""
    pairs = children(node)
    if pairs is None:
        if isinstance(node, np.ndarray):
            return node if node.dtype.kind in "biufc" else plain(node.tolist())
        is_storable = node is None or isinstance(node, (bool, int, float, str, bytes, np.number))
        return node if is_storable else repr(node)
    if isinstance(node, (list, tuple)):
        return (tuple if isinstance(node, tuple) else list)(plain(child) for _, child in pairs)
    return {key: plain(child) for key, child in pairs}


def write(kind: Format, path: Path, state: Mapping[str, Any]) -> None:
    tree, arrays = nested_state.split(state)
    # Equal arrays are stored once: one layer's output is the next one's input.
    first_keys: dict[Any, str] = {}
    stored_as = {
        key: first_keys.setdefault((a.dtype, a.shape, hashlib.blake2b(a.tobytes()).digest()), key)
        for key, a in arrays.items()
    }
    distinct = {key: arrays[key] for key in first_keys.values()}
    copies = {key: first for key, first in stored_as.items() if key != first}
    metadata = {"state": json.dumps(tree), "copies": json.dumps(copies)}
    try:
        checkpoint_file.write_with_checksum(kind, path, metadata, distinct)
    except OSError as error:
        raise DataError(f"Cannot write {path}: {error}.") from error


def read(kind: Format, path: StrPath) -> Any:
    try:
        tree, arrays, metadata = checkpoint_file.read_with_checksum(kind, Path(path))
    except CheckpointError as error:
        hint = "" if kind.hint in str(error) else f" {kind.hint}"
        raise DataError(f"Cannot read {kind.noun}. {error}{hint}") from error
    copies = {key: arrays[first].copy() for key, first in json.loads(metadata["copies"]).items()}
    return nested_state.join(tree, arrays | copies)
