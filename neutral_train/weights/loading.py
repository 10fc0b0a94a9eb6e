"""Loads the weights that fit a model, and reports the rest."""

import logging
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from neutral_train.backend.contracts import Model
from neutral_train.backend.registry import wrap_model
from neutral_train.backend.weight_names import BATCH_COUNTER
from neutral_train.errors import CheckpointError
from neutral_train.utils.checks import check_bool, listing
from neutral_train.weights.other_forms import other_form
from neutral_train.weights.placing import Placing, place
from neutral_train.weights.renaming import Rename
from neutral_train.weights.slips import naming_slip
from neutral_train.weights.sources import Weights, read_weights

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
    model: Any,
    source: Any,
    *,
    strict: bool = False,
    rename: Rename = None,
    averaged: bool | None = None,
) -> LoadReport:
    """Copy the weights that fit into `model`, and report the rest.

    Nothing is loaded if nothing fits, or if the source holds weights of the model under another
    name or in another form. The error then gives the fix.

    Args:
        model: A model of either framework.
        source: A checkpoint, a safetensors, PyTorch or MXNet .params file, "hf:repo/name", or a
            dict of arrays.
        strict: Change nothing unless everything fits.
        rename: A dict from prefixes in the source to prefixes in the model, or a function from a
            name to a name. None as a result leaves the array out.
        averaged: Whether to take an EMAHook's weights from a checkpoint. None takes them from a
            best checkpoint, as they are what was judged, and from no other.
    """
    if averaged is not None:
        check_bool("averaged", averaged)
    wrapped = wrap_model(model)
    shapes = wrapped.state_shapes()
    placing = place(read_weights(source, averaged, shapes), wrapped, rename)
    fitting = {target: placing.weights[name] for name, target in placing.fitting.items()}
    report = _report(wrapped, placing, fitting)
    origin = "The dict" if isinstance(source, Mapping) else str(source)
    gaps = _gaps(report, placing)
    fault = other_form(wrapped, placing) or _tie_fault(wrapped, placing, fitting)
    fault = fault or naming_slip(placing, [*report.missing, *report.mismatched], rename)
    if fault or not fitting or (strict and gaps):
        raise CheckpointError(
            f"{origin} does not fit the model, so nothing was loaded.{gaps} {fault or ''}".rstrip()
        )
    was_deferred = bool(wrapped.deferred_names())
    wrapped.load_state({n: a[()] if a.dtype == object else a for n, a in fitting.items()})
    # Ties between deferred weights show only now that they exist.
    if was_deferred and (conflict := _tie_fault(wrapped, placing, fitting)):
        raise CheckpointError(f"{conflict} Then load again.")
    if gaps:
        _log.warning("%s: %d arrays were loaded.%s", origin, len(fitting), gaps)
    return report


def conflict_between_tied(model: Model, fitting: Weights) -> str | None:
    for name, first in _overruled(model, fitting).items():
        return f"The model ties {first} to {name}, but the source gives them different values."
    return None


def _overruled(model: Model, fitting: Weights) -> dict[str, str]:
    """Map each later name of a tied weight to its first, where their values differ."""
    first_names: dict[int, str] = {}
    state = {n: a for n, a in model.state().items() if n in fitting and fitting[n].dtype != object}
    firsts = {name: first_names.setdefault(id(array), name) for name, array in state.items()}
    return {
        name: first
        for name, first in firsts.items()
        if first != name and not np.array_equal(fitting[first], fitting[name], equal_nan=True)
    }


def _tie_fault(model: Model, placing: Placing, fitting: Weights) -> str | None:
    if not (conflict := conflict_between_tied(model, fitting)):
        return None
    later = _overruled(model, fitting)
    rename = {name: None for name, target in placing.fitting.items() if target in later}
    return f"{conflict} Untie them, or keep the first with rename={rename}."


def _report(model: Model, placing: Placing, fitting: Weights) -> LoadReport:
    state, shapes, placed = model.state(), placing.shapes, set(placing.places.values())
    # A tied weight may be saved under only one of its names.
    filled = {id(state[name]) for name in fitting if name in state}
    loaded = [name for name in shapes if name in fitting or id(state.get(name)) in filled]
    accounted_for = placed.union(loaded)
    return LoadReport(
        loaded=loaded,
        missing=[n for n in shapes if n not in accounted_for and not n.endswith(BATCH_COUNTER)],
        unused=placing.unused,
        mismatched=[name for name in shapes if name in placed and name not in fitting],
    )


def _gaps(report: LoadReport, placing: Placing) -> str:
    if not placing.weights:
        return " It holds no arrays."
    saved = {target: placing.weights[name].shape for name, target in placing.places.items()}
    sizes = [f"{n} ({saved[n]} saved, {placing.shapes[n]} here)" for n in report.mismatched]
    findings = {"Shapes differ": sizes, "Missing": report.missing, "Unused": report.unused}
    return "".join(f" {kind}: {listing(names)}." for kind, names in findings.items() if names)
