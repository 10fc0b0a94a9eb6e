"""Nested values in one safetensors file with a format, a version and a checksum. No pickle."""

import hashlib
import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from neutral_train.checkpoint import file_format, nested_state
from neutral_train.errors import DataError
from neutral_train.utils.files import StrPath
from neutral_train.utils.nested import children


class Format(NamedTuple):
    name: str
    version: int
    noun: str
    hint: str  # Where to get such a file.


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
    metadata = {"format": kind.name, "format_version": str(kind.version), "state": json.dumps(tree)}
    metadata["copies"] = json.dumps(
        {key: first for key, first in stored_as.items() if key != first}
    )
    try:
        file_format.write_with_checksum(path, metadata, distinct)
    except OSError as error:
        raise DataError(f"Cannot write {path}: {error}.") from error


def read(kind: Format, path: StrPath) -> Any:
    from safetensors import SafetensorError, safe_open

    try:
        with safe_open(path, framework="numpy") as file:
            metadata: Mapping[str, str] = file.metadata() or {}
            if metadata.get("format") != kind.name:
                raise DataError(f"{path} is not {kind.noun}. {kind.hint}")
            arrays = {key: file.get_tensor(key) for key in file.keys()}  # noqa: SIM118
    except (OSError, SafetensorError, TypeError) as error:
        raise DataError(f"Cannot read {kind.noun} from {path}: {error}. {kind.hint}") from error
    if metadata.get("format_version") != str(kind.version):
        raise DataError(
            f"{path} has another format version than {kind.version}. Upgrade neutral_train."
        )
    if metadata.get("crc32") != file_format.checksum(metadata, arrays):
        raise DataError(f"{path} is damaged: its checksum does not match.")
    copies = {key: arrays[first].copy() for key, first in json.loads(metadata["copies"]).items()}
    return nested_state.join(json.loads(metadata["state"]), arrays | copies)
