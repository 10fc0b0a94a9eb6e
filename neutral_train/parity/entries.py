"""From paired units to paired arrays."""

from dataclasses import dataclass, field

import numpy as np

from neutral_train.backend.loss_shapes import squeezed
from neutral_train.errors import PairingError
from neutral_train.parity.evidence import Weights
from neutral_train.parity.units import NEUTRAL, Unit
from neutral_train.weights.carrying import carry, whole_name
from neutral_train.weights.weight_map import WeightMap

Pairs = list[tuple[Unit, Unit]]


@dataclass
class Mapped:
    map: WeightMap = field(default_factory=WeightMap)
    # Each pair's own faults, and whether they keep the weights from being transferred.
    faults: list[tuple[Unit, Unit, str, bool]] = field(default_factory=list)
    to_freeze: list[str] = field(default_factory=list)  # In b, to train as a does.


def map_entries(pairs: Pairs, weights: Weights, given: WeightMap) -> Mapped:
    mapped = Mapped()
    for a, b in pairs:
        for role in dict.fromkeys([*a.entries, *b.entries]):
            if not (role in a.entries and a.entries[role].name in given.ignored):
                _map_role(mapped, a, b, role, weights)
    taken = {*given.values(), *given.filled}
    own = {source: target for source, target in mapped.map.items() if target not in taken}
    mapped.map.pairs = own | given.pairs
    mapped.map.filled = {
        k: v for k, v in mapped.map.filled.items() if k not in taken
    } | given.filled
    mapped.map.ignored = [
        n for n in dict.fromkeys(mapped.map.ignored + given.ignored) if n not in given
    ]
    _check_ties(mapped, pairs)
    return mapped


def _map_role(mapped: Mapped, a: Unit, b: Unit, role: str, weights: Weights) -> None:
    source, target, notes = a.entries.get(role), b.entries.get(role), mapped.map.notes
    is_fixed_in_a, is_fixed_in_b = (role in unit.settings.get("fixed", ()) for unit in (a, b))
    a_ignores, b_ignores = (
        role == "weight" and unit.settings.get("ignores_scale") for unit in (a, b)
    )
    if target is not None and (source is None or a_ignores):
        if role not in NEUTRAL:
            mapped.faults.append((a, b, f"b has a {role} here, and a has none.", True))
            return
        mapped.map.filled[target.name] = NEUTRAL[role]
        if source is not None:
            mapped.map.ignored.append(source.name)
            notes.append(
                f"{source.name} is ignored by its BatchNorm (scale=False), whatever it stores, so "
                f"{target.name} is set to 1."
            )
        elif not is_fixed_in_b:
            mapped.faults.append((a, b, f"b has a {role} here, and a has none.", False))
    elif source is not None and target is None:
        is_neutral = a_ignores or (weights[whole_name(source.name)] == NEUTRAL.get(role)).all()
        mapped.map.ignored.append(source.name)
        if not (is_fixed_in_a and is_neutral):
            mapped.faults.append((a, b, f"a has a {role} here, and b has none.", not is_neutral))
    elif source is not None and target is not None:
        if squeezed(source.shape) != squeezed(target.shape) and a.kind != "group_norm":
            mapped.faults.append(
                (a, b, f"The {role} has shape {source.shape} in a, and {target.shape} in b.", True)
            )
            return
        mapped.map.pairs[source.name] = target.name
        if b_ignores:
            is_one = bool((weights[source.name] == 1).all())
            mapped.faults.append(
                (
                    a,
                    b,
                    "b's BatchNorm has scale=False, and ignores the scale that a uses.",
                    not is_one,
                )
            )
        elif source.is_trainable != target.is_trainable and not (is_fixed_in_a or is_fixed_in_b):
            frozen = "b" if source.is_trainable else "a"
            mapped.faults.append((a, b, f"The {role} is frozen in {frozen} only.", False))
        elif source.is_trainable and is_fixed_in_b:
            mapped.faults.append(
                (a, b, f"The {role} is switched off in b, and trains in a.", False)
            )
    if source and target and is_fixed_in_a and target.is_trainable:
        mapped.to_freeze.append(target.name)
        notes.append(f"{source.name} is fixed in a. Freeze {target.name}, or b will train it.")


def _check_ties(mapped: Mapped, pairs: Pairs) -> None:
    first_partners: dict[tuple[int, str], tuple[str, str]] = {}
    for a, b in pairs:
        for role in a.entries.keys() & b.entries.keys():
            both = (a.entries[role], b.entries[role])
            for side, (own, other) in enumerate((both, both[::-1])):
                name, partner = first_partners.setdefault(
                    (side, own.tied_to), (own.name, other.tied_to)
                )
                if partner != other.tied_to:
                    fault = (
                        f"{'ab'[side]} ties {own.name} to {name}, and {'ba'[side]} keeps them "
                        "apart."
                    )
                    mapped.faults.append((a, b, fault, side == 1))


def for_b(weight_map: WeightMap, weights: Weights, units: list[Unit]) -> Weights:
    shapes = {entry.name: entry.shape for unit in units for entry in unit.entries.values()}
    carried = carry(weight_map, weights, shapes)
    for name, value in weight_map.filled.items():
        if name not in shapes:
            raise PairingError(f"The weight map fills {name!r}, which the second model lacks.")
        carried[name] = np.full(shapes[name], value)
    for name, values in carried.items():
        if values.shape != shapes[name]:
            raise PairingError(f"{name} has shape {shapes[name]}, but would get {values.shape}.")
    return carried
