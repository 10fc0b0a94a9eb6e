"""Where each named state lies in a checkpoint, and how it gets there from its rank and back.

The top level is rank 0's. "processes" has an entry for each rank, with what is that rank's own.
"""

import itertools
import json
from collections.abc import Mapping
from dataclasses import replace
from typing import Any, TypeVar

import numpy as np

from neutral_train.backend.contracts import Shard
from neutral_train.backend.values import to_numpy_briefly
from neutral_train.distributed.strategy import Strategy
from neutral_train.errors import CheckpointError
from neutral_train.storage import checkpoint_file, nested_state
from neutral_train.storage.checkpoint_file import Checkpoint
from neutral_train.storage.nested_state import Encoded, FlatArrays, ToNative
from neutral_train.storage.shards import Keep, keep_whole

States = dict[str, Any]
Outline = TypeVar("Outline")

_NEVER_SHARED = ("random", "data")
_NOT_LOADED = ("processes", "is_best", "judged_averages", "experiment", "launch")
_ABSENT_FROM_FIRST_RELEASE = ("training_flags", "evaluations")


def to_file(states: Mapping[str, Any], other_ranks: list[Encoded]) -> dict[str, Any]:
    own = {name: states[name] for name in _NEVER_SHARED}
    shared = {name: state for name, state in states.items() if name not in own}
    weights, left_out = shared.pop("model"), states["frozen"] or {}
    base = {name: weights[name] for name in left_out}
    hooks = {key: _without_copies_of(base, state) for key, state in shared.pop("hooks").items()}
    # These two come first, so that an array which they share with another part has their key.
    first = {"model": {n: each for n, each in weights.items() if n not in base}, "hooks": hooks}
    return first | shared | {"processes": [own, *other_ranks]}


def _without_copies_of(base: Mapping[str, Any], state: Any) -> Any:
    """An EMAHook starts a missing average from its weight, so one that equals it need not be."""
    if not (base and isinstance(state, dict) and state.get("starts_from_weights") is True):
        return state
    averages = {
        name: average
        for name, average in state["averages"].items()
        if name not in base or (to_numpy_briefly(average) != to_numpy_briefly(base[name])).any()
    }
    return state | {"averages": averages}


def from_file(checkpoint: Checkpoint, strategy: Strategy, to_native: ToNative) -> States:
    """Return this rank's states. One that the file does not know has no "random"."""
    states: States = {name: {} for name in _ABSENT_FROM_FIRST_RELEASE}
    states["frozen"] = None
    for name in checkpoint.tree.keys() - _NOT_LOADED:
        states[name] = checkpoint.section(name, to_native if name == "hooks" else None)
    entries, rank = checkpoint.tree["processes"], strategy.rank
    is_known = rank < len(entries) and num_ranks(checkpoint) == strategy.world_size
    own = nested_state.join(entries[rank if is_known else 0], checkpoint.arrays, to_native)
    states["progress"].update(own.pop("counters", {}))
    if "hooks" in own:
        own["hooks"].update({key: states["hooks"][key] for key in own.pop("hooks_like_rank_0")})
    if rank and not is_known:
        own["random"], own["data"]["mark"] = {}, {}
    return {**states, **own}


def num_ranks(checkpoint: Checkpoint) -> int:
    return int(checkpoint.tree.get("launch", {}).get("ranks", 1))


def gather_ranks(own: States, strategy: Strategy) -> list[Encoded]:
    """Return, on rank 0, the entries of the other ranks."""
    purpose, hooks, entry = "collecting each rank's state", own["hooks"], None
    digests = {key: _digest(state) for key, state in hooks.items()}
    of_rank_0 = strategy.all_gather(digests, purpose)[0]
    if strategy.rank:  # A hook's state may be as large as the model, and is mostly the same.
        alike = [key for key in hooks if digests[key] == of_rank_0.get(key)]
        states = {"counters" if name == "progress" else name: own[name] for name in own}
        states["hooks"] = {key: state for key, state in hooks.items() if key not in alike}
        states["hooks_like_rank_0"] = alike
        entry = nested_state.split_at(f"processes/{strategy.rank}", states)
        if any(isinstance(array, Shard) for array in entry.arrays.values()):
            raise CheckpointError(
                "A hook keeps sharded arrays beside state that differs between the ranks, which "
                "cannot be saved. Keep the two in separate hooks."
            )
    return list(filter(None, strategy.communicator.gather(entry, 0, purpose)))


def from_rank_0(
    checkpoint: Checkpoint | None, strategy: Strategy, keep: Keep = keep_whole
) -> Checkpoint | None:
    """Send every rank the file that rank 0 has read, so that the hosts need not share a disk.

    An array that it has kept a part of is read again, and each rank keeps its own.
    """
    purpose, arrays = "reading the checkpoint", checkpoint.arrays if checkpoint else {}
    forms = {key: (a.shape, a.dtype) for key, a in arrays.items() if isinstance(a, Shard)}
    outline = replace(checkpoint, arrays={}) if checkpoint else None
    whole = {key: array for key, array in arrays.items() if key not in forms}
    (outline, forms), whole = broadcast((outline, forms), whole, strategy, purpose)
    if outline is None:
        return None
    empty = (np.empty(*form) for form in forms.values())
    buffers = checkpoint_file.read_again(outline.path, forms) if forms and checkpoint else empty
    for key, buffer in zip(forms, buffers, strict=True):
        strategy.communicator.broadcast(buffer, 0, purpose)
        whole[key] = arrays[key] if checkpoint else keep(key, buffer)
    return replace(outline, arrays=whole)


def broadcast(
    outline: Outline, arrays: FlatArrays, strategy: Strategy, purpose: str
) -> tuple[Outline, FlatArrays]:
    """Return rank 0's arguments on every rank. The arrays travel as they are, without pickle."""
    forms = {key: (array.shape, array.dtype) for key, array in arrays.items()}
    outline, forms = strategy.all_gather((outline, forms), purpose)[0]
    if strategy.rank:
        arrays = {key: np.empty(*form) for key, form in forms.items()}
    for array in arrays.values():
        strategy.communicator.broadcast(array, 0, purpose)
    return outline, arrays


def _digest(state: Any) -> str:
    tree, arrays = nested_state.split_at("", state)
    whole = {key: array for key, array in arrays.items() if not isinstance(array, Shard)}
    return checkpoint_file.checksum({"state": json.dumps(tree)}, whole)


def numbered(name: str, number: int) -> str:
    """The name of what each optimizer has one of: "optimizer", "optimizer#2" and so on."""
    return f"{name}#{number + 1}" if number else name


def optimizer_entries(states: Mapping[str, Any]) -> list[Any]:
    names = (numbered("optimizer", number) for number in itertools.count())
    return [states[name] for name in itertools.takewhile(states.__contains__, names)]
