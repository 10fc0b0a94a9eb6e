"""Fits a checkpoint's optimizer state to the optimizer of a twin."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from neutral_train.backend.contracts import Optimizer
from neutral_train.backend.registry import frameworks
from neutral_train.checkpoint.cross_backend import CrossBackendWeights
from neutral_train.checkpoint.layout import numbered
from neutral_train.errors import CheckpointError
from neutral_train.utils.checks import listing
from neutral_train.weights.map_application import unsliced_name

_SLOTS = {
    "SGD": {"momentum_buffer"},
    "Adam": {"step", "exp_avg", "exp_avg_sq"},
    "AdamW": {"step", "exp_avg", "exp_avg_sq"},
    "RMSprop": {"step", "square_avg", "momentum_buffer", "grad_avg"},
}


def optimizer_state(
    states: Mapping[str, Any], weights: CrossBackendWeights, optimizer: Optimizer, number: int
) -> dict[str, Any]:
    saved = states[numbered("optimizer", number)]
    if not weights.changes_backend:
        return {**saved, "parameters": _renamed_slots(weights, saved["parameters"], optimizer)}
    if rates := states["progress"].get("last_rates"):
        rate = rates[number]
    else:  # The first release's files have it only among the metrics.
        logged = states["metrics"].get("lr", {}).get("window")
        rate = logged[-1] if logged else optimizer.rates.get_rates()[0]
    source = frameworks().get(states["backend"])
    kind, slots = (
        source.portable_optimizer_state(saved, rate)
        if source
        else (saved["kind"], saved["parameters"])
    )
    slots = {name: {k: v for k, v in own.items() if v is not None} for name, own in slots.items()}
    extra = sorted({key for own in slots.values() for key in own} - _SLOTS.get(kind, set()))
    if kind != optimizer.portable_kind or kind not in _SLOTS or extra:
        holds = f"{saved['kind']}{f' with {listing(extra)}' if extra and kind in _SLOTS else ''}"
        raise CheckpointError(
            f"the state of {holds} cannot become that of {optimizer.kind}: what converts is "
            "each nt.optim rule, and the frameworks' own SGD and Adam, to the same rule"
        )
    if (saved["kind"], optimizer.kind) != (kind, kind):
        weights.notices.append(
            f"The state of {saved['kind']} was converted for {optimizer.kind}, but MXNet's own "
            "update rule differs from PyTorch's, so the run goes on a little differently."
        )
    if changed := sorted({key for group in saved.get("groups", ()) for key in group}):
        weights.notices.append(
            f"The run had changed the optimizer's {listing(changed)}. That is not carried over."
        )
    slots = {
        n: own | ({"step": int(own["step"])} if "step" in own else {})
        for n, own in slots.items()
        if own
    }
    if source is not None and (betas := optimizer.adam_betas()):
        types = (
            source.hyperparameter_dtype,
            frameworks()[weights.backend.name].hyperparameter_dtype,
        )
        slots = {name: _for_rounded_betas(own, betas, *types) for name, own in slots.items()}
    step = states["progress"]["num_updates_completed"]
    state = optimizer.from_portable_state(_renamed_slots(weights, slots, optimizer), rate, step)
    return {**state, "kind": optimizer.kind, "outside": saved.get("outside", {})}


def _renamed_slots(
    weights: CrossBackendWeights, slots: dict[str, Any], optimizer: Optimizer
) -> dict[str, Any]:
    state, held = weights.model.state(), optimizer.state_names()
    first_names = {id(state[name]): name for name in held if name in state}
    renamed = {name: own for name, own in slots.items() if name not in weights.saved}
    for key in dict.fromkeys(key for own in slots.values() for key in own):
        values = {name: own[key] for name, own in slots.items() if key in own}
        arrays = {n: v for n, v in values.items() if isinstance(v, np.ndarray) and v.ndim}
        others = {
            unsliced_name(t): values[n]
            for s, t in weights.map.items()
            if (n := unsliced_name(s)) in values and n not in arrays
        }
        for name, value in {**others, **weights.renamed(arrays)}.items():
            renamed.setdefault(first_names.get(id(state.get(name)), name), {})[key] = value
    _note_who_trains(weights, renamed, held)
    return renamed


def _note_who_trains(weights: CrossBackendWeights, slots: dict[str, Any], held: set[str]) -> None:
    parameters = {name: p for name, p in weights.model.parameters().items() if name in held}
    if frozen := [name for name, p in parameters.items() if name in slots and not p.is_trainable]:
        weights.notices.append(f"{listing(frozen)} was trained in that run, and is frozen here.")
    fresh = [name for name, p in parameters.items() if p.is_trainable and name not in slots]
    if slots and fresh:
        weights.notices.append(
            f"{listing(fresh)} has no optimizer state in the file, and trains here. Was it "
            "frozen, unused or tied in that run?"
        )


def _for_rounded_betas(
    slots: dict[str, Any], betas: Sequence[float], before: str, after: str
) -> dict[str, Any]:
    """In float32, 1 - 0.999 is off by 1e-5, and so is the size of Adam's second moment."""
    scaled = dict(slots)
    for key, beta in zip(("exp_avg", "exp_avg_sq"), betas, strict=True):
        old, new = (
            1 - float(np.array(float(beta), kind)) ** slots["step"] for kind in (before, after)
        )
        scaled[key] = slots[key] * (new / old if old else 1)
    return scaled
