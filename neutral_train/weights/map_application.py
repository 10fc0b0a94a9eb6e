"""Applies a weight map: expands its layers into weights, then slices and joins the arrays."""

import re
from collections.abc import Collection, Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from neutral_train.backend.contracts import Shape
from neutral_train.backend.loss_shapes import squeezed
from neutral_train.backend.weight_names import common_name
from neutral_train.errors import PairingError
from neutral_train.utils.checks import suggestion
from neutral_train.weights.sources import Weights
from neutral_train.weights.weight_map import WeightMap

_SLICE = re.compile(r"(.+)#(\d+)/(\d+)")


def unsliced_name(name: str) -> str:
    """Drop the suffix that names a slice, as in "in_proj_weight#1/3"."""
    return match[1] if (match := _SLICE.fullmatch(name)) else name


def resolve_weight_map(
    given: WeightMap, sources: Collection[str], targets: Collection[str]
) -> WeightMap:
    """Invert the map if it was made the other way, and expand paired layers into their weights."""

    def count(names: Collection[str], among: Collection[str]) -> int:
        return sum(bool(_names_under(unsliced_name(name), among)) for name in names)

    firsts, seconds = list(given), list(given.values())
    as_given = count(firsts, sources) + count(seconds, targets)
    if count(seconds, sources) + count(firsts, targets) > as_given:
        given = WeightMap(dict(zip(seconds, firsts, strict=True)))
    pairs: dict[str, str] = {}
    for first, second in sorted(given.items(), key=lambda pair: len(pair[0])):  # The longest wins.
        for name, among, side in ((first, sources, "first"), (second, targets, "second")):
            if not _names_under(unsliced_name(name), among):
                hint = suggestion(name, [*among, *(each.rpartition(".")[0] for each in among)])
                raise PairingError(
                    f"The weight map names {name!r}, which the {side} model lacks.{hint}"
                )
            if (part := _SLICE.fullmatch(name)) and int(part[2]) >= int(part[3]):
                raise PairingError(f"The weight map names {name!r}, but parts count from 0.")
        if (unsliced_name(first) in sources) != (unsliced_name(second) in targets):
            raise PairingError(
                f"The weight map pairs {first!r} with {second!r}, but one is a layer and the other "
                "a weight. Name two layers, or two weights."
            )
        if unsliced_name(first) in sources:
            pairs[first] = second
            continue
        free = {common_name(n).removeprefix(second): n for n in _names_under(second, targets)}
        ends = {n: common_name(n).removeprefix(first) for n in _names_under(first, sources)}
        pairs |= {name: free[end] for name, end in ends.items() if end in free}
    for target in pairs.values():
        if len(clashing := [name for name in pairs if pairs[name] == target]) > 1:
            raise PairingError(f"The weight map sends both {' and '.join(clashing)} to {target}.")
    ignored = [each for name in given.ignored for each in _names_under(name, sources) or [name]]
    return WeightMap(pairs, dict(given.filled), ignored)


def _names_under(path: str, names: Collection[str]) -> list[str]:
    return [name for name in names if name == path or name.startswith(f"{path}.")]


def apply_weight_map(
    pairs: Mapping[str, str], values: Mapping[str, Any], shapes: Mapping[str, Shape | None]
) -> Weights:
    """Rename, cut and join `values`. GroupNorm's entries are repeated or merged to fit `shapes`."""
    result: Weights = {}
    parts: dict[str, dict[int, NDArray[Any]]] = {}
    for source, target in pairs.items():
        if unsliced_name(source) not in values:
            continue
        array = np.asarray(values[unsliced_name(source)])
        if match := _SLICE.fullmatch(source):
            array = np.array_split(array, int(match[3]))[int(match[2])]
        if match := _SLICE.fullmatch(target):
            parts.setdefault(match[1], {})[int(match[2])] = array
        else:
            result[target] = _reshaped(array, shapes.get(target), source, target)
    return result | {
        n: np.concatenate([each[k] for k in sorted(each)]) for n, each in parts.items()
    }


def _reshaped(array: NDArray[Any], shape: Shape | None, source: str, target: str) -> NDArray[Any]:
    if shape is not None and squeezed(shape) == squeezed(array.shape):
        return array.reshape(shape)
    is_per_group = shape is not None and len(shape) == array.ndim == 1 and shape[0] and array.size
    spellings = {name.rpartition(".")[2] for name in (source, target)}
    if not (shape and is_per_group and spellings in ({"gamma", "weight"}, {"beta", "bias"})):
        return array
    if shape[0] % array.size == 0:
        return np.repeat(array, shape[0] // array.size)
    if array.size % shape[0]:
        return array
    groups = array.reshape(shape[0], -1)
    if (groups != groups[:, :1]).any():
        raise PairingError(
            f"{source} has a value for each of {array.size} channels, but {target} only one for "
            f"each of {shape[0]} groups, as Gluon's GroupNorm does. They differ within a group, so "
            "it cannot hold them. Follow that layer with a scale and a shift for each channel."
        )
    return groups[:, 0]
