"""Matches the names in a Gluon `export`, such as "arg:net0_dense3_weight", to a model's own."""

import logging
import re
from collections import defaultdict
from collections.abc import Collection, Mapping
from typing import Any

from neutral_train._weight_names import BATCH_COUNTER, common_name
from neutral_train.backend.contracts import Shape

_log = logging.getLogger("neutral_train")

MARKS = ("arg:", "aux:")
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
    return _by_spelling(weights, shapes) or _by_order(weights, shapes)


def _by_own_name(names: Collection[str], own_names: Mapping[str, str]) -> dict[str, str]:
    """Gluon numbers layers as they are created, so one net's numbers vary between processes."""
    structural = {own: name for name, own in own_names.items()}
    if all(name in structural for name in names):
        return {name: structural[name] for name in names}
    ours, theirs = _numbers_by_kind(structural), _numbers_by_kind(names)
    places = {}
    for name in names:
        match = _NUMBERED.fullmatch(name)
        own = name
        if match is not None:
            kind, number, rest = match.groups()
            if len(theirs[kind]) != len(ours[kind]):  # Any pairing could be off by one.
                continue
            own = f"{kind}{ours[kind][theirs[kind].index(int(number))]}{rest}"
        if own in structural:
            places[name] = structural[own]
    return places


def _numbers_by_kind(names: Collection[str]) -> dict[str, list[int]]:
    """Only a name's first number varies. Inside a block, the counts start at 0."""
    numbers: dict[str, set[int]] = defaultdict(set)
    for match in filter(None, map(_NUMBERED.fullmatch, names)):
        numbers[match[1]].add(int(match[2]))
    return defaultdict(list, {kind: sorted(found) for kind, found in numbers.items()})


def _dotted(name: str) -> str:
    match = _LAST_PART.fullmatch(name)
    return common_name(f"{match[1]}.{match[2]}") if match else name


def _by_spelling(names: Collection[str], shapes: Mapping[str, Shape | None]) -> dict[str, str]:
    """For layers that were given a prefix: "net0_fc1_weight" is "fc1.weight"."""
    flat = {common_name(name).replace(".", "_"): name for name in shapes}
    for num_dropped in (0, 1):  # The whole net's own prefix, if it has one.
        spelt = {n: _dotted(n).replace(".", "_").split("_", num_dropped)[-1] for n in names}
        # Gluon's own "conv1" is the second convolution, not a layer of that name.
        if all(new in flat for new in spelt.values()) and len(set(spelt.values())) == len(names):
            return {name: flat[new] for name, new in spelt.items()}
    return {}


def _by_order(weights: Mapping[str, Any], shapes: Mapping[str, Shape | None]) -> dict[str, str]:
    """Pair layers in order, but only where the two lists agree in every shape."""
    theirs: dict[str, dict[str, str]] = defaultdict(dict)
    ours: dict[str, dict[str, str]] = defaultdict(dict)
    for name in weights:
        layer, _, part = _dotted(name).rpartition(".")
        theirs[layer][part] = name
    for name in shapes:
        layer, _, part = common_name(name).rpartition(".")
        if part != BATCH_COUNTER:
            ours[layer][part] = name
    signatures = [{part: weights[n].shape for part, n in each.items()} for each in theirs.values()]
    if signatures != [{part: shapes[n] for part, n in each.items()} for each in ours.values()]:
        return {}
    _log.warning(
        "An exported file's names are not this model's, so its layers were paired in order. Every "
        "shape agrees, but layers of equal shape could be swapped: compare the outputs."
    )
    layers = zip(theirs.values(), ours.values(), strict=True)
    return {name: mine[part] for saved, mine in layers for part, name in saved.items()}
