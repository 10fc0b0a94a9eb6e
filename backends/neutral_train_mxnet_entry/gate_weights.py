"""Joins the weights that `mx.rnn.save_rnn_checkpoint` saves gate by gate."""

import itertools
import re
from collections.abc import Iterable
from typing import Any

import numpy as np
from numpy.typing import NDArray

_GATES = (("_i", "_f", "_c", "_o"), ("_r", "_z", "_o"), ("",))  # LSTM, GRU and plain.
Weights = dict[str, NDArray[Any]]


def with_joined_gates(weights: Weights, variables: Iterable[str]) -> Weights:
    weights = dict(weights)
    for name, gates in itertools.product([n for n in variables if n not in weights], _GATES):
        is_fused = name.endswith("parameters")
        parts = _of_a_fused_layer(name, gates, weights) if is_fused else _of_a_cell(name, gates)
        if not (parts and all(part in weights for part in parts)):
            continue
        if is_fused or len({weights[part].shape for part in parts}) == 1:
            arrays = [np.atleast_1d(weights.pop(part)) for part in parts]
            weights[name] = np.concatenate(arrays, axis=None if is_fused else 0)
    return weights


def _of_a_cell(name: str, gates: tuple[str, ...]) -> list[str]:
    match = re.fullmatch(r"(.*[ih]2h)(_weight|_bias)", name)
    return [f"{match[1]}{gate}{match[2]}" for gate in gates] if match else []


def _of_a_fused_layer(name: str, gates: tuple[str, ...], weights: Weights) -> list[str]:
    prefix, cells = name.removesuffix("parameters"), list[str]()
    for level in itertools.count():
        starts = (f"{prefix}{direction}{level}" for direction in "lr")
        if not (found := [each for each in starts if f"{each}_i2h{gates[0]}_weight" in weights]):
            break
        cells += found
    order = itertools.product(("weight", "bias"), cells, ("i2h", "h2h"), gates)
    return [f"{cell}_{link}{gate}_{role}" for role, cell, link, gate in order]
