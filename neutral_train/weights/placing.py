"""Finds each saved array's place in a model."""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property

from neutral_train.backend.contracts import Model, Shape
from neutral_train.backend.weight_names import BATCH_COUNTER, common_name
from neutral_train.checkpoint.validate import shape_fits
from neutral_train.weights.exported_names import MARKS, dotted, structural_names
from neutral_train.weights.renaming import Rename, renamed
from neutral_train.weights.sources import Weights
from neutral_train.weights.spelling import plain_name, without_wrappers

# The closest match comes first.
_SPELLINGS = (str, common_name, lambda name: common_name(without_wrappers(name)), plain_name)


@dataclass(frozen=True)
class Placing:
    weights: Weights  # By the source's names.
    shapes: Mapping[str, Shape | None]  # By the model's.
    spellings: dict[str, str]  # The plain new name of each array that was not left out.
    places: dict[str, str]  # From the source's names to the model's, whatever the shapes.
    has_counters: bool  # The source's names are Gluon's own, such as "dense3_weight".

    @cached_property
    def fitting(self) -> dict[str, str]:
        places = self.places.items()
        return {
            n: target for n, target in places if shape_fits(self.shapes[target], self.weights[n])
        }

    @cached_property
    def unused(self) -> list[str]:
        return [n for n in self.spellings if n not in self.places and not n.endswith(BATCH_COUNTER)]


def place(weights: Weights, model: Model, rename: Rename) -> Placing:
    shapes = model.state_shapes()
    is_exported = any(name.startswith(MARKS) for name in weights)
    if is_exported:
        weights = {n.partition(":")[2] if n.startswith(MARKS) else n: a for n, a in weights.items()}
    new_names = renamed(weights, rename)
    places = _by_name(new_names, shapes)
    # `collect_params().save` uses the same names as an export, without the marks.
    has_counters = is_exported or not any("." in name or name in shapes for name in weights)
    if has_counters:
        taken = set(places.values())
        rest = {new: name for name, new in new_names.items() if name not in places}
        arrays = {new: weights[name] for new, name in rest.items()}
        free = {name: shape for name, shape in shapes.items() if name not in taken}
        found = structural_names(arrays, free, model.exported_names())
        places |= {rest[new]: target for new, target in found.items() if target in free}
        new_names = {name: dotted(new).lstrip(".") for name, new in new_names.items()}
    # A scalar of MXNet's has one axis, and one of PyTorch's has none.
    scalars = {
        name: weights[name].reshape(shape)
        for name, target in places.items()
        if (shape := shapes[target]) is not None and {shape, weights[name].shape} == {(), (1,)}
    }
    spellings = {name: plain_name(new) for name, new in new_names.items()}
    return Placing(weights | scalars, shapes, spellings, places, has_counters)


def _by_name(new_names: Mapping[str, str], shapes: Mapping[str, Shape | None]) -> dict[str, str]:
    """Pair the names that are spelt alike, unless a third is spelt so too."""
    places: dict[str, str] = {}
    for spell in _SPELLINGS:
        taken = set(places.values())
        alike: dict[str, tuple[list[str], list[str]]] = defaultdict(lambda: ([], []))
        for name in (name for name in new_names if name not in places):
            alike[spell(new_names[name])][0].append(name)
        for name in (name for name in shapes if name not in taken):
            alike[spell(name)][1].append(name)
        places |= {a[0]: b[0] for a, b in alike.values() if len(a) == len(b) == 1}
    return places
