"""Reads named arrays from wherever weights are kept. A file is recognised by its content."""

import os
from collections.abc import Collection, Mapping
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any, NamedTuple

from neutral_train.backend.values import widen_bfloat16
from neutral_train.errors import CheckpointError, NeutralTrainError, UsageError
from neutral_train.storage import checkpoint_file
from neutral_train.storage.shards import Keep, keep_whole
from neutral_train.utils.checks import type_name
from neutral_train.weights import params_file, pth_file, safetensors_file
from neutral_train.weights.dtypes import UnreadableArray
from neutral_train.weights.hub import download
from neutral_train.weights.left_out import Fingerprints
from neutral_train.weights.nested_checkpoint import Weights as Weights
from neutral_train.weights.nested_checkpoint import find_weights


class Source(NamedTuple):
    weights: Weights  # bfloat16 is still that.
    left_out: Fingerprints


def read_weights(source: object, averaged: bool | None) -> Weights:
    """Return the arrays that `source` holds, in NumPy's own types."""
    weights: Weights = widen_bfloat16(read_source(source, averaged).weights)
    return weights


def read_source(
    source: object, averaged: bool | None, wanted: Collection[str] = (), keep: Keep = keep_whole
) -> Source:
    """`wanted` holds the model's names, which help to find its weights in a nested source."""
    if isinstance(source, Mapping):
        _refuse_averaged(averaged, "A dict")
        try:
            # Copies, as these may be weights of the very model that is loaded.
            return Source({n: a.copy() for n, a in find_weights(source, wanted).items()}, {})
        except UnreadableArray as error:
            raise CheckpointError(f"In the dict, {error}") from error
    if not isinstance(source, (str, os.PathLike)):
        raise UsageError(
            f"source must be a path, 'hf:repo/name' or a dict of arrays, not {type_name(source)}."
        )
    is_remote = isinstance(source, str) and source.startswith("hf:")
    paths = download(str(source)) if is_remote else [Path(source).expanduser()]
    whole = Source({}, {})
    for shard in (_read_file(path, averaged, wanted, keep) for path in paths):
        whole.weights.update(shard.weights)
        whole.left_out.update(shard.left_out)
    return whole


def _read_file(path: Path, averaged: bool | None, wanted: Collection[str], keep: Keep) -> Source:
    if not path.is_file():
        raise CheckpointError(f"There is no weights file at {path}.")
    try:
        with path.open("rb") as file:
            start = file.read(512)
        is_safetensors = start[8:9] == b"{"
        metadata = safetensors_file.read_metadata(path) if is_safetensors else {}
        if metadata.get("format") == checkpoint_file.FORMAT:
            return from_checkpoint(read_for_weights(path, keep), averaged)
        _refuse_averaged(averaged, str(path))
        if is_safetensors:
            return Source(safetensors_file.read_safetensors(path, keep), {})
        if start.startswith(params_file.MAGIC):
            return Source(params_file.read_params(path), {})
        if read_pth := pth_file.reader_for(start):
            return Source(find_weights(read_pth(path), wanted), {})
    except NeutralTrainError:
        raise
    except UnreadableArray as error:
        raise CheckpointError(f"In {path}, {error}") from error
    except PermissionError as error:
        raise CheckpointError(f"Cannot read {path}: {error.strerror}.") from error
    except MemoryError as error:
        raise CheckpointError(f"{path} asks for more memory than is free.") from error
    except Exception as error:  # Damaged input can make pickle raise nearly anything.
        raise CheckpointError(
            f"{path} is cut short or damaged: {error}. Fetch it again."
        ) from error
    if start.startswith(b"version https://git-lfs"):
        raise CheckpointError(f"{path} is a Git LFS pointer, not the weights. Run `git lfs pull`.")
    raise CheckpointError(
        f"{path} is no safetensors, PyTorch or MXNet .params file: it starts with {start[:16]!r}."
    )


def _refuse_averaged(averaged: bool | None, what: str) -> None:
    if averaged:
        raise CheckpointError(
            f"{what} holds no averaged weights. Only the checkpoint of a run with an EMAHook does."
        )


def read_for_weights(path: Path, keep: Keep) -> checkpoint_file.Checkpoint:
    return checkpoint_file.read(path, ("model/", "hooks/"), keep)


def from_checkpoint(checkpoint: checkpoint_file.Checkpoint, averaged: bool | None) -> Source:
    weights = find_weights({"model": checkpoint.section("model")})
    left_out = checkpoint.tree.get("frozen") or {}
    states = checkpoint.section("hooks").values()
    averages = [state["averages"] for state in states if holds_averages(state, weights | left_out)]
    if not averages:
        _refuse_averaged(averaged, str(checkpoint.path))
    elif _was_judged_by_averages(checkpoint) if averaged is None else averaged:
        weights.update(averages[-1])  # Of several, an evaluation sees the last.
    return Source(weights, {name: each for name, each in left_out.items() if name not in weights})


def _was_judged_by_averages(checkpoint: checkpoint_file.Checkpoint) -> bool:
    """Files that do not say so themselves are known by the name that they were saved under."""
    name = checkpoint.header.saved_as
    by_name = name == "best.safetensors" or fnmatchcase(name, "best_*.safetensors")
    return bool(checkpoint.tree.get("judged_averages", checkpoint.tree.get("is_best", by_name)))


def holds_averages(hook_state: Any, weights: Mapping[str, Any]) -> bool:
    """Recognise an EMAHook's state, or a subclass's. The hook itself may not be at hand."""
    averages = hook_state.get("averages") if isinstance(hook_state, dict) else None
    return isinstance(averages, dict) and averages.keys() <= weights.keys()
