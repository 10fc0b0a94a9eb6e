"""Loads the weights that fit a model, and reports the rest."""

import logging
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from neutral_train._checks import listing
from neutral_train._weight_names import BATCH_COUNTER, common_name
from neutral_train.backend.contracts import Model, Shape
from neutral_train.backend.registry import wrap_model
from neutral_train.checkpoint._validate import shape_fits
from neutral_train.errors import CheckpointError
from neutral_train.weights import _exported_names
from neutral_train.weights._renaming import (
    Rename,
    likeliest_renaming,
    renamed,
    without_wrappers,
)
from neutral_train.weights._sources import Weights, read_weights

_log = logging.getLogger("neutral_train")


@dataclass(frozen=True)
class LoadReport:
    """`unused` holds the source's names. The other lists hold the model's."""

    loaded: list[str]
    missing: list[str]  # The source has nothing for these.
    unused: list[str]  # The model has no place for these.
    mismatched: list[str]  # Both have these, in different shapes.

    def __str__(self) -> str:
        rest = [f"{kind}: {listing(names)}" for kind, names in vars(self).items() if names]
        return "; ".join([f"{len(self.loaded)} arrays loaded", *rest[bool(self.loaded) :]])


def load_weights(
    model: Any, source: Any, *, strict: bool = False, rename: Rename = None, averaged: bool = False
) -> LoadReport:
    """Copy the weights that fit into `model`. If none does, that is an error.

    Args:
        source: A checkpoint, a safetensors, PyTorch or MXNet .params file, "hf:repo/name", or a
            dict of arrays.
        strict: Change nothing unless everything fits.
        rename: A dict from prefixes in the source to prefixes in the model, or a function from a
            name to a name. None as a result leaves the array out.
        averaged: Take an EMAHook's weights from a checkpoint.
    """
    wrapped = wrap_model(model)
    weights, shapes = read_weights(source, averaged), wrapped.state_shapes()
    is_exported = any(name.startswith(_exported_names.MARKS) for name in weights)
    if is_exported:
        weights = {name.partition(":")[2]: values for name, values in weights.items()}
    new_names = renamed(weights, rename)
    places = _places(new_names, shapes)
    # `collect_params().save` uses the same names as an export, without the marks.
    if is_exported or not (places or any("." in name for name in weights)):
        rest = {new: name for name, new in new_names.items() if name not in places}
        arrays = {new: weights[name] for new, name in rest.items()}
        found = _exported_names.structural_names(arrays, shapes, wrapped.exported_names())
        places |= {rest[new]: place for new, place in found.items() if place not in places.values()}
    fitting = {
        place: weights[name]
        for name, place in places.items()
        if shape_fits(shapes[place], weights[name])
    }
    report = _report(wrapped, shapes, [n for n in new_names if n not in places], places, fitting)
    if not fitting or report.missing or report.unused or report.mismatched:
        origin = "The dict" if isinstance(source, Mapping) else str(source)
        advice = _advice(report, weights, shapes, places)
        if not fitting or strict:
            raise CheckpointError(
                f"{origin} does not fit the model, so nothing was loaded.{advice}"
            )
        _log.warning("%s: %d arrays were loaded.%s", origin, len(fitting), advice)
    if conflict := conflict_between_tied(wrapped, fitting):
        if strict:
            raise CheckpointError(f"{conflict} Nothing was loaded. Leave one out with rename.")
        _log.warning("%s The second is used.", conflict)
    wrapped.load_state({name: fitting[name] for name in shapes if name in fitting})
    return report


def _places(new_names: Mapping[str, str], shapes: Mapping[str, Shape | None]) -> dict[str, str]:
    """Map the source's names to the model's. An exact match comes before a respelt one."""
    places = {name: new for name, new in new_names.items() if new in shapes}
    taken = set(places.values())
    free = {common_name(name): name for name in shapes if name not in taken}
    for name, new in new_names.items():
        for spelling in (common_name(new), common_name(without_wrappers(new))):
            if name not in places and spelling in free:
                places[name] = free.pop(spelling)
    return places


def conflict_between_tied(model: Model, fitting: Weights) -> str | None:
    first_names: dict[int, str] = {}
    for name, array in model.state().items():
        first = first_names.setdefault(id(array), name) if name in fitting else name
        if first != name and not np.array_equal(fitting[first], fitting[name], equal_nan=True):
            return f"The model ties {first} to {name}, but the source gives them different values."
    return None


def _report(
    model: Model,
    shapes: Mapping[str, Shape | None],
    unused: list[str],
    places: Mapping[str, str],
    fitting: Weights,
) -> LoadReport:
    state, placed = model.state(), set(places.values())
    # A tied weight may be saved under only one of its names.
    filled = {id(state[name]) for name in fitting if name in state}
    loaded = [name for name in shapes if name in fitting or id(state.get(name)) in filled]
    accounted_for = placed.union(loaded)
    return LoadReport(
        loaded=loaded,
        missing=[n for n in shapes if n not in accounted_for and not n.endswith(BATCH_COUNTER)],
        unused=[name for name in unused if not name.endswith(BATCH_COUNTER)],
        mismatched=[name for name in shapes if name in placed and name not in fitting],
    )


def _advice(
    report: LoadReport,
    weights: Weights,
    shapes: Mapping[str, Shape | None],
    places: Mapping[str, str],
) -> str:
    saved_shape = {place: weights[name].shape for name, place in places.items()}
    sizes = [f"{n} ({saved_shape[n]} saved, {shapes[n]} here)" for n in report.mismatched]
    findings = {"Shapes differ": sizes, "Missing": report.missing, "Unused": report.unused}
    text = "".join(f" {kind}: {listing(names)}." for kind, names in findings.items() if names)
    by_last_part = defaultdict(list)
    for name in report.missing:
        by_last_part[common_name(name).rpartition(".")[2]].append(name)
    pairs = [
        (name, place)
        for name in report.unused[:300]
        for place in by_last_part[common_name(name).rpartition(".")[2]]
        if shape_fits(shapes[place], weights[name])
    ]
    if swap := likeliest_renaming(pairs):
        return f"{text} Did you mean rename={dict([swap])}?"
    return f"{text} It holds no arrays." if not weights else text
