"""A model's parameters and buffers, grouped into the layers that get paired."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

from neutral_train.backend.contracts import Shape
from neutral_train.backend.loss_shapes import squeezed
from neutral_train.backend.weight_names import BATCH_COUNTER, role_of
from neutral_train.debug.model_probe import ModelProbe
from neutral_train.utils.text import shapes_text

IDENTITY_VALUES = {
    "weight": 1.0,
    "bias": 0.0,
}  # The values at which a scale and a shift do nothing.
STATISTICS = ("running_mean", "running_var")
_PREFIXED = re.compile(r"(.+?)_(weight|bias|gamma|beta|(?:running|moving)_(?:mean|var))")


@dataclass
class StateEntry:
    """One parameter or buffer."""

    name: str
    shape: Shape
    is_parameter: bool
    is_trainable: bool
    tied_to: str  # The first name of the same array.


@dataclass
class WeightedLayer:
    """A layer that holds weights, or a group of weights that acts as one inside a larger layer."""

    path: str
    owner: str  # The path of the module that holds it. For such a group, it is not `path`.
    type: str
    kind: str
    settings: dict[str, Any]
    entries: dict[str, StateEntry]  # By role, such as "weight" or "running_mean".

    @property
    def entry_names(self) -> list[str]:
        return [entry.name for entry in self.entries.values()]

    @property
    def signature(self) -> tuple[Any, ...]:
        """Layers can be paired if this is equal. Their kinds may differ: that is a finding."""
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


Layers = list[WeightedLayer]


def layers_by_entry(layers: Layers) -> dict[str, WeightedLayer]:
    return {name: layer for layer in layers for name in layer.entry_names}


def weighted_layers(probe: ModelProbe) -> Layers:
    """In the order of registration. Deferred weights that no pass has reached are left out."""
    state, parameters = probe.model.state(), probe.model.parameters()
    first_names: dict[int, str] = {}
    entries: dict[str, StateEntry] = {}
    by_layer: dict[str, dict[str, StateEntry]] = {path: {} for path in probe.layers}
    for name, array in state.items():
        if not probe.arrays.is_array(array) or name.endswith(BATCH_COUNTER):
            continue
        first, owner = first_names.setdefault(id(array), name), probe.owner(name)
        key = name.removeprefix(f"{owner}.") if owner else name
        parameter = parameters.get(first)
        flags = parameter is not None, parameter is not None and parameter.is_trainable
        entries[name] = StateEntry(name, tuple(array.shape), *flags, first)
        is_own = first == name or "." not in key  # Else it is a whole layer under a second path.
        if is_own and owner not in probe.graph_layers:
            by_layer[owner][key] = entries[name]
    for path, layer in probe.graph_layers.items():
        by_layer[path] = {role: entries[n] for role, n in layer.weights.items() if n in entries}
    return [layer for path, held in by_layer.items() for layer in _split_layer(probe, path, held)]


def _split_layer(
    probe: ModelProbe, path: str, by_key: dict[str, StateEntry]
) -> Iterator[WeightedLayer]:
    kind, settings = probe.describe(path)
    # A cell's weights are those of a recurrent layer's first.
    entries = {role_of(key).removesuffix("_l0"): entry for key, entry in by_key.items()}
    name = probe.type_of(path)
    is_plain = len(entries) == len(by_key) and set(entries) <= {*IDENTITY_VALUES, *STATISTICS}
    if entries and (kind != "other" or is_plain):
        yield WeightedLayer(path, path, name, kind, settings, entries)
        return
    # PyTorch's attention, or a graph that runs only as a whole, holds
    # the weights of layers that it never calls.
    by_prefix: dict[str, dict[str, StateEntry]] = {}
    for key, entry in by_key.items():
        prefix, role = match.groups() if (match := _PREFIXED.fullmatch(key)) else (key, "weight")
        by_prefix.setdefault(prefix, {})[role_of(role)] = entry
    for prefix, held in by_prefix.items():
        held = held if len(held) > 1 else {"weight": next(iter(held.values()))}
        kind = "fused" if prefix == "in_proj" else "other"
        yield WeightedLayer(f"{path}.{prefix}".lstrip("."), path, name, kind, {}, held)


def split_fused_projections(layers: Layers) -> Layers:
    """Cut attention's fused projection into query, key and value, for a twin with three layers."""

    def third(entry: StateEntry, number: int) -> StateEntry:
        name, shape = f"{entry.name}#{number}/3", (entry.shape[0] // 3, *entry.shape[1:])
        return replace(entry, name=name, shape=shape, tied_to=name)

    def parts(layer: WeightedLayer) -> Iterator[WeightedLayer]:
        for n, name in enumerate(("query", "key", "value")):
            entries = {role: third(entry, n) for role, entry in layer.entries.items()}
            yield replace(layer, path=f"{layer.path}.{name}", kind="other", entries=entries)

    return [
        part for layer in layers for part in (parts(layer) if layer.kind == "fused" else [layer])
    ]
