"""Loads the weights that fit a model, and reports the rest."""

import logging
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from neutral_train.backend.contracts import Model
from neutral_train.backend.registry import backend_of_model, wrap_model
from neutral_train.backend.values import widen_bfloat16
from neutral_train.backend.weight_names import BATCH_COUNTER
from neutral_train.errors import CheckpointError
from neutral_train.storage.shards import keep_own_part, keep_whole
from neutral_train.utils.checks import check_bool, listing
from neutral_train.utils.files import StrPath
from neutral_train.weights.incompatibilities import find_incompatibility
from neutral_train.weights.key_matching import KeyMatch, match_keys
from neutral_train.weights.left_out import base_problem, stand_ins
from neutral_train.weights.rename_hints import suggest_rename
from neutral_train.weights.renaming import Rename
from neutral_train.weights.sources import Weights, read_source

_log = logging.getLogger("neutral_train")


@dataclass(frozen=True)
class LoadReport:
    """What `load_weights` did with each name. `str` gives a summary in one line.

    Attributes:
        loaded: The model's entries that got values, or had those that a checkpoint leaves out.
        missing: The model's entries that the source has nothing for.
        unused: The source's arrays, by its own names, that the model has no place for.
        mismatched: The model's entries that the source has in another shape.
    """

    loaded: list[str]
    missing: list[str]
    unused: list[str]
    mismatched: list[str]

    def __str__(self) -> str:
        rest = [f"{kind}: {listing(names)}" for kind, names in vars(self).items() if names]
        return "; ".join([f"{len(self.loaded)} arrays loaded", *rest[bool(self.loaded) :]])


def load_weights(
    model: Any,
    source: StrPath | Mapping[str, Any],
    *,
    strict: bool = False,
    rename: Rename = None,
    averaged: bool | None = None,
) -> LoadReport:
    """Copy the weights that fit into a model, from a file of either framework.

    It is like `load_state_dict(..., strict=False)`, but skips arrays of another shape, and sees
    through prefixes such as "module." and the other framework's names. A partial load logs a
    warning. No code in the file is run.

    Args:
        model: A model of either framework.
        source: The path of a checkpoint or of a safetensors, PyTorch or MXNet .params file;
            "hf:repo/name" for the Hugging Face Hub; or a dict of arrays.
        strict: Change nothing unless everything fits.
        rename: A dict from prefixes in the source to prefixes in the model, or a function from a
            name to a name. None as a result leaves the array out.
        averaged: Whether to take an EMAHook's weights from a checkpoint. None gives a best
            checkpoint's weights as they were judged, and any other's training weights.

    Returns:
        The names that were loaded, missing, unused or of another shape.

    Raises:
        CheckpointError: The source cannot be read, nothing fits, `strict` is not met, or the source
            holds weights of the model under another name or in another form. Or it is a
            checkpoint without its frozen weights, and the model has others. The message gives the
            fix.

    Example:
        old = nn.ModuleDict({"encoder": nn.Linear(4, 8), "head": nn.Linear(8, 1000)})
        new = nn.ModuleDict({"backbone": nn.Linear(4, 8), "head": nn.Linear(8, 3)})
        report = nt.load_weights(new, old.state_dict(), rename={"encoder.": "backbone."})
        assert report.mismatched == ["head.weight", "head.bias"]
    """
    if averaged is not None:
        check_bool("averaged", averaged)
    report, warning = load_what_fits(model, source, strict, rename, averaged)
    if warning:
        _log.warning("%s", warning)
    return report


def load_what_fits(
    model: Any,
    source: StrPath | Mapping[str, Any],
    strict: bool = False,
    rename: Rename = None,
    averaged: bool | None = None,
) -> tuple[LoadReport, str]:
    """Return the report, and what to say of a partial load."""
    wrapped = wrap_model(model)
    shapes = wrapped.state_shapes()
    arrays = backend_of_model(model).arrays
    keep = keep_own_part(wrapped, arrays) if rename is None else keep_whole
    weights, left_out = read_source(source, averaged, shapes, keep)
    if not arrays.has_bfloat16:
        weights = widen_bfloat16(weights)
    keys = match_keys(weights | stand_ins(left_out), wrapped, rename)
    base = {target: left_out[name] for name, target in keys.loadable.items() if name in left_out}
    loadable = {t: keys.weights[name] for name, t in keys.loadable.items() if t not in base}
    report = _report(wrapped, keys)
    origin = "The dict" if isinstance(source, Mapping) else str(source)
    gaps = _describe_gaps(report, keys)
    problem = find_incompatibility(wrapped, keys) or _tie_problem(wrapped, keys, loadable)
    problem = problem or suggest_rename(keys, [*report.missing, *report.mismatched], rename)
    if problem or not keys.loadable or (strict and gaps):
        message = f"{origin} does not fit the model, so nothing was loaded.{gaps} {problem or ''}"
        raise CheckpointError(message.rstrip())
    if problem := base_problem(wrapped, base):
        raise CheckpointError(
            f"Nothing was loaded from {origin}: {problem}. To take only what the file holds, load "
            "nt.read_checkpoint(path).weights."
        )
    was_deferred = bool(wrapped.deferred_names())
    wrapped.load_state({n: a[()] if a.dtype == object else a for n, a in loadable.items()})
    # Ties between deferred weights show only now that they exist.
    if was_deferred and (conflict := _tie_problem(wrapped, keys, loadable)):
        raise CheckpointError(f"{conflict} Then load again.")
    return report, gaps and f"{origin}: {len(loadable)} arrays were loaded.{gaps}"


def tied_weight_conflict(model: Model, loadable: Weights) -> str | None:
    for name, first in _conflicting_ties(model, loadable).items():
        return f"The model ties {first} to {name}, but the source gives them different values."
    return None


def _conflicting_ties(model: Model, loadable: Weights) -> dict[str, str]:
    """Map each later name of a tied weight to its first, where their values differ."""
    first_names: dict[int, str] = {}
    conflicts = {}
    for name, array in model.state().items():
        if name in loadable and loadable[name].dtype != object:
            first = first_names.setdefault(id(array), name)
            a, b = (
                getattr(loadable[n], "values", loadable[n]) for n in (first, name)
            )  # A Shard's.
            if a is not b and not np.array_equal(a, b, equal_nan=True):
                conflicts[name] = first
    return conflicts


def _tie_problem(model: Model, keys: KeyMatch, loadable: Weights) -> str | None:
    if not (conflict := tied_weight_conflict(model, loadable)):
        return None
    later = _conflicting_ties(model, loadable)
    rename = {name: None for name, target in keys.loadable.items() if target in later}
    return f"{conflict} Untie them, or keep the first with rename={rename}."


def _report(model: Model, keys: KeyMatch) -> LoadReport:
    loadable = set(keys.loadable.values())
    state, shapes, matched = model.state(), keys.shapes, set(keys.targets.values())
    # A tied weight may be saved under only one of its names.
    filled = {id(state[name]) for name in loadable if name in state}
    loaded = [name for name in shapes if name in loadable or id(state.get(name)) in filled]
    accounted_for = matched.union(loaded)
    return LoadReport(
        loaded=loaded,
        missing=[n for n in shapes if n not in accounted_for and not n.endswith(BATCH_COUNTER)],
        unused=keys.unused,
        mismatched=[name for name in shapes if name in matched and name not in loadable],
    )


def _describe_gaps(report: LoadReport, keys: KeyMatch) -> str:
    if not keys.weights:
        return " It holds no arrays."
    saved = {target: keys.weights[name].shape for name, target in keys.targets.items()}
    sizes = [f"{n} ({saved[n]} saved, {keys.shapes[n]} here)" for n in report.mismatched]
    findings = {"Shapes differ": sizes, "Missing": report.missing, "Unused": report.unused}
    return "".join(f" {kind}: {listing(names)}." for kind, names in findings.items() if names)
