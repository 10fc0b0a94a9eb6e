"""Finds saved weights that are the model's, but reparametrized, transposed or of another type.

To copy such a weight would give other values, and to skip it would leave it random.
"""

import re
from typing import Any

import numpy as np
from numpy.typing import NDArray

from neutral_train.backend.contracts import Description, Model
from neutral_train.backend.loss_shapes import squeezed
from neutral_train.backend.registry import backend_of_model
from neutral_train.backend.values import to_numpy
from neutral_train.utils.checks import listing
from neutral_train.utils.nested import leaves
from neutral_train.weights.key_matching import KeyMatch
from neutral_train.weights.key_names import canonical_name
from neutral_train.weights.pth_pickle import PickleStub

# What normalisation, pruning and quantization add to the name of the weight that they split up.
_SUFFIX = re.compile(r"(_(g|v|u|orig|mask|scale|scale_inv)|\.absmax)$")
_SCALES = re.compile(r"(?<![^.])(SCB|scale_weight)$")


def find_incompatibility(model: Model, keys: KeyMatch) -> str | None:
    """Say what the first such weight is, and what to do about it."""
    if problem := _reparametrization_mismatch(keys):
        return problem
    state = model.state()
    for name, target in keys.targets.items():
        values, shape = keys.weights[name], keys.shapes[target] or ()
        if values.dtype == object and any(isinstance(x, PickleStub) for x in leaves(values[()])):
            return (
                f"{name} holds objects that only unpickling can build. Load the result of "
                f"torch.load as a dict, or leave it out: rename={ {name: None} }."
            )
        if name in keys.loadable:
            is_complex = values.dtype.kind == "c" and target in state
            if is_complex and to_numpy(state[target]).dtype.kind != "c" and values.imag.any():
                return f"{name} is complex, and {target} is real. Make the layer complex."
        elif sorted(squeezed(values.shape)) == sorted(squeezed(shape)):
            return (
                f"{name} has the values for {target}, but with other axes. Transpose or reshape "
                f"it and load the result as a dict, or leave it out: rename={ {name: None} }."
            )
    return _norm_mismatch(model, keys)


def _base_name(name: str) -> str:
    return _SCALES.sub("weight", _SUFFIX.sub("", name))


def _reparametrization_mismatch(keys: KeyMatch) -> str | None:
    here = {_base_name(canonical_name(name)): canonical_name(name) for name in keys.shapes}
    for name in keys.unused:
        base = _base_name(keys.canonical[name])
        if base not in here:
            continue
        saved = {n: each for n, each in keys.canonical.items() if _base_name(each) == base}
        own = {n: canonical_name(n) for n in keys.shapes if _base_name(canonical_name(n)) == base}
        if set(saved.values()) != set(own.values()):
            return (
                f"The source keeps {base} as {listing(saved)}, and the model as {listing(own)}. "
                "Normalise, prune or quantize both alike, or undo that before saving. To leave it "
                f"out on purpose, pass rename={dict.fromkeys(saved)}."
            )
    return None


def loses_scale(layer: Description, scale: NDArray[Any]) -> bool:
    """Gluon's BatchNorm with `scale=False` holds a scale, but computes with 1."""
    return bool(layer.settings.get("ignores_scale") and np.any(scale != 1))


def _norm_mismatch(model: Model, keys: KeyMatch) -> str | None:
    """Only one framework calls a scale "gamma", so a change of that word is a change of rules."""
    cross_framework = {
        name: target
        for name, target in keys.targets.items()
        if name.endswith("gamma") != target.endswith("gamma")
    }
    if not cross_framework:
        return None
    inspector = backend_of_model(model.native).inspector(model)
    layers = inspector.layers()
    for name, target in cross_framework.items():
        if (path := target.rpartition(".")[0]) not in layers:
            continue
        layer = inspector.describe(layers[path])
        if layer.kind == "group_norm" and name not in keys.loadable:
            return (
                "Gluon's GroupNorm has a scale for each group, and PyTorch's for each channel, so "
                f"{name} is not {target}. nt.parity.transfer converts them."
            )
        if name in keys.loadable and loses_scale(layer, keys.weights[name]):
            return (
                f"The BatchNorm of {target} has scale=False, and would ignore {name}. Build it "
                f"with scale=True, or leave that out: rename={ {name: None} }."
            )
    return None
