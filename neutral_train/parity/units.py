"""A model's weights, grouped into the units that get paired: mostly its layers."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

from neutral_train.backend.contracts import Shape
from neutral_train.backend.loss_shapes import squeezed
from neutral_train.backend.weight_names import BATCH_COUNTER, role_of
from neutral_train.debug.model_probe import ModelProbe
from neutral_train.utils.text import shapes_text

NEUTRAL = {"weight": 1.0, "bias": 0.0}  # The values at which a scale and a shift do nothing.
STATISTICS = ("running_mean", "running_var")
_PREFIXED = re.compile(r"(.+?)_(weight|bias|gamma|beta|(?:running|moving)_(?:mean|var))")


@dataclass
class Entry:
    name: str
    shape: Shape
    is_parameter: bool
    is_trainable: bool
    tied_to: str  # The first name of the same array.


@dataclass
class Unit:
    path: str
    layer: str  # Differs from `path` for an array that its layer uses in a way of its own.
    type: str
    kind: str
    settings: dict[str, Any]
    entries: dict[str, Entry]  # By role.

    @property
    def signature(self) -> tuple[Any, ...]:
        """Units can be paired if this is equal. Their kinds may differ: that is a finding."""
        if self.kind == "group_norm":
            return ("groups", self.settings["groups"])
        role = min(self.entries, key=lambda role: (not role.startswith("weight"), role))
        return squeezed(self.entries[role].shape)

    @property
    def is_optional(self) -> bool:
        """A twin may do without it: a constant, or a layer whose parameters are switched off."""
        return not any(
            role in STATISTICS
            or (entry.is_parameter and role not in self.settings.get("fixed", ()))
            for role, entry in self.entries.items()
        )

    def __str__(self) -> str:
        shape = shapes_text([next(iter(self.entries.values())).shape])
        return f"{self.path or '(model)'} ({self.type}, {shape})"


def units_of(look: ModelProbe) -> list[Unit]:
    """In the order of registration. Deferred weights that no pass has reached are left out."""
    state, parameters = look.model.state(), look.model.parameters()
    first_names: dict[int, str] = {}
    by_layer: dict[str, dict[str, Entry]] = {path: {} for path in look.layers}
    for name, array in state.items():
        if not look.arrays.is_array(array) or name.endswith(BATCH_COUNTER):
            continue
        first, owner = first_names.setdefault(id(array), name), look.owner(name)
        key = name.removeprefix(f"{owner}.") if owner else name
        if first == name or "." not in key:  # Else it is a whole layer under a second path.
            parameter = parameters.get(first)
            flags = parameter is not None, parameter is not None and parameter.is_trainable
            by_layer[owner][key] = Entry(name, tuple(array.shape), *flags, first)
    return [unit for path, entries in by_layer.items() for unit in _units_in(look, path, entries)]


def _units_in(look: ModelProbe, path: str, by_key: dict[str, Entry]) -> Iterator[Unit]:
    kind, settings = look.describe(path)
    # A cell's weights are those of a recurrent layer's first.
    entries = {role_of(key).removesuffix("_l0"): entry for key, entry in by_key.items()}
    name = look.type_of(path)
    is_plain = len(entries) == len(by_key) and set(entries) <= {*NEUTRAL, *STATISTICS}
    if entries and (kind != "other" or is_plain):
        yield Unit(path, path, name, kind, settings, entries)
        return
    # An imported graph, or PyTorch's attention, holds the weights of layers that it never calls.
    by_prefix: dict[str, dict[str, Entry]] = {}
    for key, entry in by_key.items():
        prefix, role = match.groups() if (match := _PREFIXED.fullmatch(key)) else (key, "weight")
        by_prefix.setdefault(prefix, {})[role_of(role)] = entry
    for prefix, held in by_prefix.items():
        held = held if len(held) > 1 else {"weight": next(iter(held.values()))}
        kind = "fused" if prefix == "in_proj" else "other"
        yield Unit(f"{path}.{prefix}".lstrip("."), path, name, kind, {}, held)


def with_projections_apart(units: list[Unit]) -> list[Unit]:
    """Cut attention's fused projection into query, key and value, for a twin with three layers."""

    def third(entry: Entry, number: int) -> Entry:
        name, shape = f"{entry.name}#{number}/3", (entry.shape[0] // 3, *entry.shape[1:])
        return replace(entry, name=name, shape=shape, tied_to=name)

    def parts(unit: Unit) -> Iterator[Unit]:
        for n, name in enumerate(("query", "key", "value")):
            entries = {role: third(entry, n) for role, entry in unit.entries.items()}
            yield replace(unit, path=f"{unit.path}.{name}", kind="other", entries=entries)

    return [part for unit in units for part in (parts(unit) if unit.kind == "fused" else [unit])]
