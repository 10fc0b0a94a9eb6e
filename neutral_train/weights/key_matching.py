"""Matches the keys of a saved state dict to a model's."""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from neutral_train.backend.contracts import Model, Shape
from neutral_train.backend.weight_names import BATCH_COUNTER, common_name
from neutral_train.weights.exported_names import EXPORT_PREFIX, dotted, structural_names
from neutral_train.weights.key_names import canonical_name, without_wrappers
from neutral_train.weights.renaming import Rename, renamed
from neutral_train.weights.sources import Weights

# The closest match comes first.
_NORMALISERS = (str, common_name, lambda name: common_name(without_wrappers(name)), canonical_name)


@dataclass(frozen=True)
class KeyMatch:
    """Which saved array belongs to which entry of the model."""

    weights: Weights  # By the source's names.
    shapes: Mapping[str, Shape | None]  # By the model's.
    canonical: dict[str, str]  # Each kept array's canonical name, after `rename`.
    targets: dict[str, str]  # From the source's names to the model's, whatever the shapes.
    has_gluon_names: bool  # The source's names are Gluon's own, such as "dense3_weight".

    @cached_property
    def loadable(self) -> dict[str, str]:
        """Those of `targets` whose shapes fit."""
        return {name: target for name, target in self.targets.items() if self.fits(name, target)}

    def fits(self, name: str, target: str) -> bool:
        return shape_fits(self.shapes[target], self.weights[name])

    @cached_property
    def unused(self) -> list[str]:
        unmatched = (name for name in self.canonical if name not in self.targets)
        return [name for name in unmatched if not name.endswith(BATCH_COUNTER)]


def match_keys(weights: Weights, model: Model, rename: Rename) -> KeyMatch:
    shapes = model.state_shapes()
    is_exported = any(map(EXPORT_PREFIX.match, weights))
    if is_exported:
        weights = {EXPORT_PREFIX.sub("", name): array for name, array in weights.items()}
    new_names = renamed(weights, rename)
    targets = _by_name(new_names, shapes)
    # `collect_params().save` uses the same names as an export, without the prefixes.
    has_gluon_names = is_exported or not any("." in name or name in shapes for name in weights)
    if has_gluon_names:
        taken = set(targets.values())
        rest = {new: name for name, new in new_names.items() if name not in targets}
        arrays = {new: weights[name] for new, name in rest.items()}
        free = {name: shape for name, shape in shapes.items() if name not in taken}
        found = structural_names(arrays, free, model.exported_names())
        targets |= {rest[new]: target for new, target in found.items() if target in free}
        new_names = {name: dotted(new).lstrip(".") for name, new in new_names.items()}
    # A scalar of MXNet's has one axis, and one of PyTorch's has none.
    scalars = {
        name: weights[name].reshape(shape)
        for name, target in targets.items()
        if (shape := shapes[target]) is not None and {shape, weights[name].shape} == {(), (1,)}
    }
    canonical = {name: canonical_name(new) for name, new in new_names.items()}
    return KeyMatch(weights | scalars, shapes, canonical, targets, has_gluon_names)


def _by_name(new_names: Mapping[str, str], shapes: Mapping[str, Shape | None]) -> dict[str, str]:
    """Pair the names that normalise to the same string, unless a third does too."""
    targets: dict[str, str] = {}
    for normalise in _NORMALISERS:
        taken = set(targets.values())
        alike: dict[str, tuple[list[str], list[str]]] = defaultdict(lambda: ([], []))
        for name in (name for name in new_names if name not in targets):
            alike[normalise(new_names[name])][0].append(name)
        for name in (name for name in shapes if name not in taken):
            alike[normalise(name)][1].append(name)
        targets |= {a[0]: b[0] for a, b in alike.values() if len(a) == len(b) == 1}
    return targets


def shape_fits(expected: Shape | None, value: Any) -> bool:
    if expected is None:
        return True
    shape = getattr(value, "shape", None)
    if shape is None or len(shape) != len(expected):
        return False
    return all(want in (0, have) for want, have in zip(expected, shape, strict=True))
