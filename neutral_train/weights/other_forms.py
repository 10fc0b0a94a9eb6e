"""Finds weights that the source holds in another form than the model does.

To copy such a weight would give other values, and to skip it would leave it random.
"""

import re

import numpy as np

from neutral_train.backend.contracts import Model
from neutral_train.backend.loss_shapes import squeezed
from neutral_train.backend.registry import backend_of_model
from neutral_train.backend.values import to_numpy
from neutral_train.utils.checks import listing
from neutral_train.utils.nested import leaves
from neutral_train.weights.placing import Placing
from neutral_train.weights.pth_pickle import StandIn
from neutral_train.weights.spelling import plain_name

# What normalisation, pruning and quantization add to the name of the weight that they split up.
_PART = re.compile(r"(_(g|v|u|orig|mask|scale|scale_inv)|\.absmax)$")
_SCALES = re.compile(r"(?<![^.])(SCB|scale_weight)$")


def other_form(model: Model, placing: Placing) -> str | None:
    """Say what the first such weight is, and what to do about it."""
    if fault := _in_other_parts(placing):
        return fault
    state = model.state()
    for name, target in placing.places.items():
        values, shape = placing.weights[name], placing.shapes[target] or ()
        if values.dtype == object and any(isinstance(x, StandIn) for x in leaves(values[()])):
            return (
                f"{name} holds objects that only unpickling can build. Load the result of "
                f"torch.load as a dict, or leave it out: rename={ {name: None} }."
            )
        if name in placing.fitting:
            is_complex = values.dtype.kind == "c" and target in state
            if is_complex and to_numpy(state[target]).dtype.kind != "c" and values.imag.any():
                return f"{name} is complex, and {target} is real. Make the layer complex."
        elif sorted(squeezed(values.shape)) == sorted(squeezed(shape)):
            return (
                f"{name} has the values for {target}, but with other axes. Transpose or reshape "
                f"it and load the result as a dict, or leave it out: rename={ {name: None} }."
            )
    return _in_other_norms(model, placing)


def _whole(spelling: str) -> str:
    return _SCALES.sub("weight", _PART.sub("", spelling))


def _in_other_parts(placing: Placing) -> str | None:
    here = {_whole(plain_name(name)): plain_name(name) for name in placing.shapes}
    for name in placing.unused:
        whole = _whole(placing.spellings[name])
        if whole not in here:
            continue
        saved = {n: each for n, each in placing.spellings.items() if _whole(each) == whole}
        own = {n: plain_name(n) for n in placing.shapes if _whole(plain_name(n)) == whole}
        if set(saved.values()) != set(own.values()):
            return (
                f"The source keeps {whole} as {listing(saved)}, and the model as {listing(own)}. "
                "Normalise, prune or quantize both alike, or undo that before saving. To leave it "
                f"out on purpose, pass rename={dict.fromkeys(saved)}."
            )
    return None


def _in_other_norms(model: Model, placing: Placing) -> str | None:
    """Only one framework calls a scale "gamma", so a change of that word is a change of rules."""
    crossing = {
        name: target
        for name, target in placing.places.items()
        if name.endswith("gamma") != target.endswith("gamma")
    }
    if not crossing:
        return None
    inspector = backend_of_model(model.native).inspector(model)
    layers = inspector.layers()
    for name, target in crossing.items():
        if (path := target.rpartition(".")[0]) not in layers:
            continue
        layer = inspector.describe(layers[path])
        if layer.kind == "group_norm" and name not in placing.fitting:
            return (
                "Gluon's GroupNorm has a scale for each group, and PyTorch's for each channel, so "
                f"{name} is not {target}. nt.parity.transfer converts them."
            )
        is_ignored = layer.settings.get("ignores_scale") and name in placing.fitting
        if is_ignored and np.any(placing.weights[name] != 1):
            return (
                f"The BatchNorm of {target} has scale=False, and would ignore {name}. Build it "
                f"with scale=True, or leave that out: rename={ {name: None} }."
            )
    return None
