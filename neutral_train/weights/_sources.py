"""Reads named arrays from wherever weights are kept. A file is recognised by its content."""

import logging
import os
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from neutral_train._checks import type_name
from neutral_train.backend._convert import to_numpy
from neutral_train.backend.registry import backend_of_array
from neutral_train.checkpoint import _file
from neutral_train.checkpoint._validate import holds_averages
from neutral_train.errors import CheckpointError, NeutralTrainError, UsageError
from neutral_train.weights import _params_file, _pth_file
from neutral_train.weights._bfloat16 import from_bfloat16
from neutral_train.weights._hub import download

_log = logging.getLogger("neutral_train")

Weights = dict[str, NDArray[Any]]

# Where training programs keep the model inside a checkpoint, the likeliest first.
_MODEL_KEYS = ("model", "state_dict", "model_state_dict", "model_state", "net", "network", "module")


def read_weights(source: Any, averaged: bool) -> Weights:
    if isinstance(source, Mapping):
        weights = _find_weights(source)
    elif isinstance(source, (str, os.PathLike)):
        is_remote = isinstance(source, str) and source.startswith("hf:")
        paths = download(str(source)) if is_remote else [Path(source).expanduser()]
        return {name: a for path in paths for name, a in _read_file(path, averaged).items()}
    else:
        raise UsageError(
            f"source must be a path, 'hf:repo/name' or a dict of arrays, not {type_name(source)}."
        )
    _refuse_averaged(averaged, "A dict")
    return weights


def _read_file(path: Path, averaged: bool) -> Weights:
    if not path.is_file():
        raise CheckpointError(f"There is no weights file at {path}.")
    try:
        with path.open("rb") as file:
            start = file.read(64)
        if start[8:9] == b"{":
            return _read_safetensors(path, averaged)
        _refuse_averaged(averaged, str(path))
        if start.startswith(_params_file.MAGIC):
            return _params_file.read_params(path)
        if start.startswith((b"PK", b"\x80")):
            return _find_weights(_pth_file.read_pth(path))
    except NeutralTrainError:
        raise
    except Exception as error:  # Damaged input can make pickle raise nearly anything.
        raise CheckpointError(
            f"{path} is cut short or damaged: {error}. Fetch it again."
        ) from error
    if start.startswith(b"version https://git-lfs"):
        raise CheckpointError(f"{path} is a Git LFS pointer, not the weights. Run `git lfs pull`.")
    raise CheckpointError(
        f"{path} is no safetensors, PyTorch or MXNet .params file: it starts with {start[:16]!r}."
    )


def _refuse_averaged(averaged: bool, what: str) -> None:
    if averaged:
        raise CheckpointError(
            f"{what} holds no averaged weights. Only the checkpoint of a run with an EMAHook does."
        )


def _read_safetensors(path: Path, averaged: bool) -> Weights:
    import safetensors

    with safetensors.safe_open(path, framework="numpy") as file:
        if (file.metadata() or {}).get("format") == _file.FORMAT:
            return _from_checkpoint(_file.read(path), averaged)
        _refuse_averaged(averaged, str(path))
        names = file.keys()
        in_bfloat16 = {name for name in names if file.get_slice(name).get_dtype() == "BF16"}
        weights = {name: file.get_tensor(name) for name in names if name not in in_bfloat16}
    for name, entry in safetensors.deserialize(path.read_bytes()) if in_bfloat16 else ():
        if name in in_bfloat16:
            weights[name] = from_bfloat16(np.frombuffer(entry["data"], "<u2")).reshape(
                entry["shape"]
            )
    return weights


def _from_checkpoint(checkpoint: _file.Checkpoint, averaged: bool) -> Weights:
    weights = _find_weights({"model": checkpoint.section("model")})
    states = checkpoint.section("hooks").values()
    averages = [state["averages"] for state in states if holds_averages(state, weights)]
    if not averages:
        _refuse_averaged(averaged, str(checkpoint.path))
    elif averaged:
        weights.update(averages[-1])
    else:
        _log.warning(
            "%s also holds averaged weights, which are what an EvalHook judged. Pass "
            "averaged=True for those.",
            checkpoint.path,
        )
    return weights


def _find_weights(saved: Any) -> Weights:
    """Go down to the model in a nested checkpoint. What is still nested gets dotted names."""
    while isinstance(saved, Mapping):
        holders = [key for key, value in saved.items() if _holds_arrays(value)]
        nested = [key for key in holders if not _is_array(saved[key])]
        known = [key for key in _MODEL_KEYS if key in nested]
        if not known and not (len(nested) == len(holders) == 1):
            break
        saved = saved[(known or nested)[0]]
    return {name: _read(array) for name, array in _arrays_in(saved)}


def _is_array(value: object) -> bool:
    return isinstance(value, (_pth_file.Tensor, np.ndarray)) or backend_of_array(value) is not None


def _holds_arrays(value: object) -> bool:
    return next(_arrays_in(value), None) is not None


def _arrays_in(node: Any, prefix: str = "") -> Iterator[tuple[str, Any]]:
    if _is_array(node):
        yield prefix.removesuffix("."), node
    elif isinstance(node, _pth_file.StandIn) and isinstance(node.state, dict):  # A whole module.
        for part in ("_parameters", "_buffers", "_modules"):
            yield from _arrays_in(node.state.get(part), prefix)
    elif isinstance(node, Mapping):
        for key, child in node.items():
            if isinstance(key, str):  # An optimizer's state is keyed by number.
                yield from _arrays_in(child, f"{prefix}{key}.")


def _read(array: Any) -> NDArray[Any]:
    return array.read() if isinstance(array, _pth_file.Tensor) else to_numpy(array)
