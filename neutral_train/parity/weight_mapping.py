"""Turns paired layers into a weight map, and applies it."""

from dataclasses import dataclass, field

import numpy as np

from neutral_train.backend.loss_shapes import squeezed
from neutral_train.errors import PairingError
from neutral_train.parity.layers import IDENTITY_VALUES, WeightedLayer
from neutral_train.parity.reference import Weights
from neutral_train.weights.map_application import apply_weight_map, unsliced_name
from neutral_train.weights.weight_map import WeightMap

LayerPairs = list[tuple[WeightedLayer, WeightedLayer]]


@dataclass
class MappedWeights:
    weight_map: WeightMap = field(default_factory=WeightMap)
    # The two layers, how they differ, and whether that keeps the weights from being transferred.
    mismatches: list[tuple[WeightedLayer, WeightedLayer, str, bool]] = field(default_factory=list)
    to_freeze: list[str] = field(default_factory=list)  # In b, to train as a does.


def map_entries(pairs: LayerPairs, weights: Weights, given: WeightMap) -> MappedWeights:
    """Pair the layers' entries by role. `weights` are a's, and `given` overrides the result."""
    mapped = MappedWeights()
    for a, b in pairs:
        for role in dict.fromkeys([*a.entries, *b.entries]):
            if not (role in a.entries and a.entries[role].name in given.ignored):
                _map_role(mapped, a, b, role, weights)
    found, taken = mapped.weight_map, {*given.values(), *given.filled}
    found.pairs = {k: target for k, target in found.items() if target not in taken} | given.pairs
    found.filled = {k: value for k, value in found.filled.items() if k not in taken} | given.filled
    found.ignored = [n for n in dict.fromkeys(found.ignored + given.ignored) if n not in given]
    _check_ties(mapped, pairs)
    return mapped


def _map_role(
    mapped: MappedWeights, a: WeightedLayer, b: WeightedLayer, role: str, weights: Weights
) -> None:
    source, target, weight_map = a.entries.get(role), b.entries.get(role), mapped.weight_map
    is_fixed_in_a, is_fixed_in_b = (role in layer.settings.get("fixed", ()) for layer in (a, b))
    a_ignores, b_ignores = (
        role == "weight" and layer.settings.get("ignores_scale") for layer in (a, b)
    )

    def mismatch(text: str, is_fatal: bool = False) -> None:
        mapped.mismatches.append((a, b, text, is_fatal))

    if target is not None and (source is None or a_ignores):
        if role not in IDENTITY_VALUES:
            mismatch(f"b has a {role} here, and a has none.", is_fatal=True)
            return
        weight_map.filled[target.name] = IDENTITY_VALUES[role]
        if source is not None:
            weight_map.ignored.append(source.name)
            weight_map.notes.append(
                f"{source.name} is ignored by its BatchNorm (scale=False), whatever it stores, so "
                f"{target.name} is set to 1."
            )
        elif not is_fixed_in_b:
            mismatch(f"b has a {role} here, and a has none.")
    elif source is not None and target is None:
        identity = IDENTITY_VALUES.get(role)
        is_identity = a_ignores or (weights[unsliced_name(source.name)] == identity).all()
        weight_map.ignored.append(source.name)
        if not (is_fixed_in_a and is_identity):
            mismatch(f"a has a {role} here, and b has none.", is_fatal=not is_identity)
    elif source is not None and target is not None:
        if squeezed(source.shape) != squeezed(target.shape) and a.kind != "group_norm":
            text = f"The {role} has shape {source.shape} in a, and {target.shape} in b."
            mismatch(text, is_fatal=True)
            return
        weight_map.pairs[source.name] = target.name
        if b_ignores:
            text = "b's BatchNorm has scale=False, and ignores the scale that a uses."
            mismatch(text, is_fatal=not (weights[source.name] == 1).all())
        elif source.is_trainable != target.is_trainable and not (is_fixed_in_a or is_fixed_in_b):
            mismatch(f"The {role} is frozen in {'b' if source.is_trainable else 'a'} only.")
        elif source.is_trainable and is_fixed_in_b:
            mismatch(f"The {role} is switched off in b, and trains in a.")
    if source and target and is_fixed_in_a and target.is_trainable:
        mapped.to_freeze.append(target.name)
        note = f"{source.name} is fixed in a. Freeze {target.name}, or b will train it."
        weight_map.notes.append(note)


def _check_ties(mapped: MappedWeights, pairs: LayerPairs) -> None:
    first_partners: dict[tuple[int, str], tuple[str, str]] = {}
    for a, b in pairs:
        for role in a.entries.keys() & b.entries.keys():
            both = (a.entries[role], b.entries[role])
            for side, (own, other) in enumerate((both, both[::-1])):
                name, partner = first_partners.setdefault(
                    (side, own.tied_to), (own.name, other.tied_to)
                )
                if partner != other.tied_to:
                    mismatch = (
                        f"{'ab'[side]} ties {own.name} to {name}, and {'ba'[side]} keeps them "
                        "apart."
                    )
                    mapped.mismatches.append((a, b, mismatch, side == 1))


def weights_for_b(weight_map: WeightMap, weights: Weights, layers: list[WeightedLayer]) -> Weights:
    """Return a's `weights` under the names and in the shapes of b's `layers`."""
    shapes = {entry.name: entry.shape for layer in layers for entry in layer.entries.values()}
    result = apply_weight_map(weight_map, weights, shapes)
    for name, value in weight_map.filled.items():
        if name not in shapes:
            raise PairingError(f"The weight map fills {name!r}, which the second model lacks.")
        result[name] = np.full(shapes[name], value)
    for name, values in result.items():
        if values.shape != shapes[name]:
            raise PairingError(f"{name} has shape {shapes[name]}, but would get {values.shape}.")
    return result
