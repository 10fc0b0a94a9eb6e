"""Where each named state lies in a checkpoint, and how it gets there from its rank and back.

The top level is rank 0's. "processes" has an entry for each rank, with what is that rank's own.
"""

import itertools
import json
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from neutral_train.distributed.strategy import Strategy
from neutral_train.storage import checkpoint_file, nested_state
from neutral_train.storage.checkpoint_file import Checkpoint
from neutral_train.storage.nested_state import Encoded, ToNative

States = dict[str, Any]

_NEVER_SHARED = ("random", "data")
_NOT_LOADED = ("processes", "is_best", "experiment", "launch")
_ABSENT_FROM_FIRST_RELEASE = ("training_flags", "evaluations")


def to_file(states: Mapping[str, Any], other_ranks: list[Encoded]) -> dict[str, Any]:
    own = {name: states[name] for name in _NEVER_SHARED}
    shared = {name: state for name, state in states.items() if name not in own}
    return shared | {"processes": [own, *other_ranks]}


def from_file(checkpoint: Checkpoint, strategy: Strategy, to_native: ToNative) -> States:
    """Return this rank's states. One that the file does not know has no "random"."""
    states: States = {name: {} for name in _ABSENT_FROM_FIRST_RELEASE}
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
    return list(filter(None, strategy.communicator.gather(entry, 0, purpose)))


def from_rank_0(checkpoint: Checkpoint | None, strategy: Strategy) -> Checkpoint | None:
    """Send every rank the file that rank 0 has read, so that the hosts need not share a disk."""
    purpose, outline = "reading the checkpoint", None
    if checkpoint is not None:
        forms = {key: (array.shape, array.dtype) for key, array in checkpoint.arrays.items()}
        outline = replace(checkpoint, arrays={}), forms
    if (outline := strategy.all_gather(outline, purpose)[0]) is None:
        return None
    if checkpoint is None:
        checkpoint = replace(outline[0], arrays={k: np.empty(*f) for k, f in outline[1].items()})
    for array in checkpoint.arrays.values():
        strategy.communicator.broadcast(array, 0, purpose)
    return checkpoint


def _digest(state: Any) -> str:
    tree, arrays = nested_state.split_at("", state)
    return checkpoint_file.checksum({"state": json.dumps(tree)}, arrays)


def numbered(name: str, number: int) -> str:
    """The name of what each optimizer has one of: "optimizer", "optimizer#2" and so on."""
    return f"{name}#{number + 1}" if number else name


def optimizer_entries(states: Mapping[str, Any]) -> list[Any]:
    names = (numbered("optimizer", number) for number in itertools.count())
    return [states[name] for name in itertools.takewhile(states.__contains__, names)]
