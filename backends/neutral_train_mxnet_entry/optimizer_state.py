"""Converts the state of MXNet's own SGD and Adam to and from PyTorch's. MXNet is not needed."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from neutral_train.errors import CheckpointError

PORTABLE_KINDS = {"mxnet.SGD": "SGD", "mxnet.NAG": "SGD", "mxnet.Adam": "Adam"}


def to_portable(kind: str, name: str, slots: Mapping[str, Any], rate: float) -> dict[str, Any]:
    state = slots["state"]
    parts = state if isinstance(state, (list, tuple)) else [state]
    is_flat = all(part is None or isinstance(part, np.ndarray) for part in parts)
    if not is_flat or len(parts) != (2 if kind == "mxnet.Adam" else 1):
        raise CheckpointError(
            f"the state of {name} is in multi_precision form, which cannot be converted"
        )
    if kind == "mxnet.Adam":
        return {"step": slots["step"], "exp_avg": state[0], "exp_avg_sq": state[1]}
    if state is None or not state.any():
        return {} if state is None else {"momentum_buffer": state}
    # MXNet keeps the rate inside the buffer.
    if not (rate := rate * slots.get("lr_mult", 1.0)):
        raise CheckpointError(
            f"the last rate was 0, so the momentum of {name} cannot be converted: use an earlier "
            "checkpoint"
        )
    return {"momentum_buffer": state / -rate}


def from_portable(kind: str, slots: Mapping[str, Any], rate: float, step: int) -> dict[str, Any]:
    if kind == "mxnet.Adam":
        return {"state": (slots["exp_avg"], slots["exp_avg_sq"]), "step": slots["step"]}
    return {"state": slots["momentum_buffer"] * -rate, "step": step}
