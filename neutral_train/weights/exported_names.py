"""Matches the names in a Gluon `export`, such as "arg:net0_dense3_weight", to a model's own."""

import re
from collections import defaultdict
from collections.abc import Collection, Mapping
from typing import Any

from neutral_train.backend.contracts import Shape
from neutral_train.backend.weight_names import common_name
from neutral_train.weights.key_names import group_by_layer

EXPORT_PREFIX = re.compile("^(arg|aux):")
_NUMBERED = re.compile(r"([^_]*?)(\d+)(_.*)")
_LAST_PART = re.compile(r"(.*?)_?((?:running|moving)_(?:mean|var)|[^_]*)")


def structural_names(
    weights: Mapping[str, Any], shapes: Mapping[str, Shape | None], own_names: Mapping[str, str]
) -> dict[str, str]:
    """Map those names of `weights` that can be placed to the model's.

    `own_names` maps the model's names to those that its framework would export, if it has any.
    """
    if own_names:
        return _by_own_name(weights, own_names)
    return _by_flat_name(weights, shapes) or _by_shape(weights, shapes)


def _by_own_name(names: Collection[str], own_names: Mapping[str, str]) -> dict[str, str]:
    """Gluon numbers layers as they are created, so one net's numbers vary between processes."""
    structural = {own: name for name, own in own_names.items()}
    if all(name in structural for name in names):
        return {name: structural[name] for name in names}
    in_model, in_file = _numbers_by_kind(structural), _numbers_by_kind(names)
    targets = {}
    for name in names:
        match = _NUMBERED.fullmatch(name)
        own = name
        if match is not None:
            kind, number, rest = match.groups()
            if len(in_file[kind]) != len(in_model[kind]):  # Any pairing could be off by one.
                continue
            own = f"{kind}{in_model[kind][in_file[kind].index(int(number))]}{rest}"
        if own in structural:
            targets[name] = structural[own]
    return targets


def _numbers_by_kind(names: Collection[str]) -> dict[str, list[int]]:
    """Only a name's first number varies. Inside a block, the counts start at 0."""
    numbers: dict[str, set[int]] = defaultdict(set)
    for match in filter(None, map(_NUMBERED.fullmatch, names)):
        numbers[match[1]].add(int(match[2]))
    return defaultdict(list, {kind: sorted(found) for kind, found in numbers.items()})


def dotted(name: str) -> str:
    """ "dense0_weight" is "dense0.weight". A name with a dot is left as it is."""
    match = None if "." in name else _LAST_PART.fullmatch(name)
    return common_name(f"{match[1]}.{match[2]}") if match else name


def _by_flat_name(names: Collection[str], shapes: Mapping[str, Shape | None]) -> dict[str, str]:
    """For layers that were given a prefix: "net0_fc1_weight" is "fc1.weight"."""
    flat = {common_name(name).replace(".", "_"): name for name in shapes}
    for num_dropped in (0, 1):  # The whole net's own prefix, if it has one.
        flattened = {n: dotted(n).replace(".", "_").split("_", num_dropped)[-1] for n in names}
        # Gluon's own "conv1" is the second convolution, not a layer of that name.
        if len(flat.keys() & flattened.values()) == len(names):
            return {name: flat[new] for name, new in flattened.items()}
    return {}


def _by_shape(weights: Mapping[str, Any], shapes: Mapping[str, Shape | None]) -> dict[str, str]:
    """Pair all the layers if their shapes allow exactly one way to, and else none."""
    in_file = group_by_layer({name: dotted(name) for name in weights}).values()
    in_model = group_by_layer({name: common_name(name) for name in shapes}).values()
    saved = {frozenset((r, weights[n].shape) for r, n in each.items()): each for each in in_file}
    here = {frozenset((r, shapes[n]) for r, n in each.items()): each for each in in_model}
    if saved.keys() != here.keys() or not len(saved) == len(in_file) == len(in_model):
        return {}
    return {name: here[key][role] for key, layer in saved.items() for role, name in layer.items()}
