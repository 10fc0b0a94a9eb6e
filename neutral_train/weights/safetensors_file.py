"""Reads and writes plain safetensors files, with the element types that NumPy lacks."""

import json
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from neutral_train.errors import CheckpointError
from neutral_train.storage import nested_state
from neutral_train.storage.shards import Keep, keep_whole
from neutral_train.weights.dtypes import UnreadableArray, decode, stored_as

_INTEGERS = {f"{sign}{bits}" for sign in "IU" for bits in (8, 16, 32, 64)}
TIES = "tied_weights"  # In an export's metadata: from each name that is left out to its array's.
_IN_NUMPY = {"BOOL", "BF16", "F16", "F32", "F64", "C64", *_INTEGERS}
_WIDENED = {
    "F8_E4M3": "float8_e4m3fn",
    "F8_E4M3FNUZ": "float8_e4m3fnuz",
    "F8_E5M2": "float8_e5m2",
    "F8_E5M2FNUZ": "float8_e5m2fnuz",
    "F8_E8M0": "float8_e8m0fnu",
}


def read_metadata(path: Path) -> dict[str, str]:
    import safetensors

    try:
        with safetensors.safe_open(path, framework="numpy") as file:
            return file.metadata() or {}
    except safetensors.SafetensorError as error:
        if "unknown variant" not in str(error):
            raise
        raise CheckpointError(
            f"{path} has an element type that safetensors {safetensors.__version__} does not "
            f"know ({error}). Upgrade safetensors."
        ) from error


def read_safetensors(path: Path, keep: Keep = keep_whole) -> dict[str, NDArray[Any]]:
    import safetensors

    with safetensors.safe_open(path, framework="numpy", backend="pread") as file:
        ties = json.loads((file.metadata() or {}).get(TIES, "{}"))
        types = {name: file.get_slice(name).get_dtype() for name in file.keys()}  # noqa: SIM118
        weights = {n: keep(n, file.get_tensor(n)) for n in types if types[n] in _IN_NUMPY}
    for name, entry in safetensors.deserialize(path.read_bytes()) if types.keys() - weights else ():
        if name not in weights:
            dtype = _WIDENED.get(types[name], types[name])
            try:
                bits = np.frombuffer(entry["data"], stored_as(dtype))
            except UnreadableArray as error:
                raise UnreadableArray(f"{name} {error}") from None
            weights[name] = decode(bits, dtype).reshape(entry["shape"])
    tied = {name: weights[first] for name, first in ties.items() if first in weights}
    return {name: weights[name] for name in types} | tied


def write_safetensors(arrays: dict[str, Any], path: Path) -> None:
    """A tied weight is stored under its first name, as transformers and `save_model` expect."""
    from safetensors.numpy import save_file

    tree, distinct = nested_state.split(arrays)
    ties = {name: tree[name]["$array"] for name in arrays if name not in distinct}
    # transformers 4 refuses a file that has metadata but no format.
    save_file(distinct, path, {"format": "pt", TIES: json.dumps(ties)})
