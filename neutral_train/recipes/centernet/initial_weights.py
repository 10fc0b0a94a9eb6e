"""The weights that training starts from."""

import math
import zlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

import neutral_train as nt
from neutral_train.backend.registry import wrap_model
from neutral_train.backend.values import to_numpy
from neutral_train.backend.weight_names import BATCH_COUNTER
from neutral_train.recipes.centernet.boxes import Array
from neutral_train.recipes.centernet.inputs import small_side
from neutral_train.recipes.centernet.maps import STRIDE
from neutral_train.recipes.saved_model import averages_in, read_record
from neutral_train.utils.checks import BadArgument, listing

_RESNET_PARTS = {"conv1": "0", "bn1": "1", **{f"layer{n}": str(n + 3) for n in (1, 2, 3, 4)}}
_CLASS_LAYER = "heads.0.2."
_SIZE_LAYER, _OFFSET_LAYER = "heads.1.2.", "heads.2.2."
_LARGE_SIDE = 12  # In cells.


def initialise(model: Any, seed: int, box_sides: Array) -> None:
    """Draw the kernels with NumPy, so that a seed gives the same start on every backend.

    The heads start quiet, on the data's middle box. Noise at their outputs would be cured by
    switching their ReLUs off, for good.
    """
    state, sides = wrap_model(model).state(), box_sides / STRIDE
    gains = {_CLASS_LAYER: 0.3, _SIZE_LAYER: _size_gain(sides), _OFFSET_LAYER: 0.1}
    for name, array in state.items():
        if tuple(array.shape[2:]) == (4, 4):
            nt.set_value(array, _bilinear(array.shape[0]))
        elif len(array.shape) == 4 and not name.endswith("offset_weight"):
            random = np.random.default_rng([seed, zlib.crc32(name.encode())])
            gain = gains.get(name.removesuffix("weight"), 1.0)
            spread = gain / math.sqrt(math.prod(array.shape[1:]))
            nt.set_value(array, random.standard_normal(array.shape, np.float32) * spread)
    nt.set_value(state[f"{_SIZE_LAYER}bias"], np.median(sides, axis=0))
    nt.set_value(state[f"{_OFFSET_LAYER}bias"], 0.5)


def _size_gain(sides: Array) -> float:
    """From a quiet start, large widths and heights grow as one. A loud one drowns small boxes."""
    has_small = small_side(sides.mean(axis=1)) < _LARGE_SIDE
    return 1.0 if has_small else 0.2 * float(np.median(sides))


def _bilinear(channels: int) -> Array:
    """The kernel with which a transposed convolution only enlarges its input.

    Three random ones scramble each of 64 neighbouring cells in another way. A few objects an
    image are too little to unlearn that, and the classes are never told apart.
    """
    ramp = np.array([0.25, 0.75, 0.75, 0.25])
    return np.multiply.outer(np.eye(channels), np.outer(ramp, ramp))


def load_backbone(model: Any, source: str) -> str:
    """Take a ResNet classifier's weights, as timm, torchvision and GluonCV name them."""

    def rename(name: str) -> str | None:
        first, dot, rest = name.removeprefix("module.").partition(".")
        return None if first == "fc" else _RESNET_PARTS.get(first, first) + dot + rest

    try:
        report = nt.load_weights(
            model.base_network.base_network, source, strict=True, rename=rename
        )
    except nt.errors.NeutralTrainError as error:
        raise BadArgument(
            f"{error} model.backbone takes a ResNet of the model's depth, or null to start from "
            "random weights.",
            "backbone",
        ) from error
    count = sum(not name.endswith(BATCH_COUNTER) for name in report.loaded)
    return f"Backbone: {count} arrays from {source}"


def load_pretrained(model: Any, classes: list[str], source: str) -> str:
    """Take a whole CenterNet's weights. A checkpoint's classes are matched by name."""
    try:
        checkpoint, record = read_record(Path(source), may_be_bare=True)
        weights: Any = source
        if record.get("task", "centernet") != "centernet":
            record = {}  # The check below says that it is of another kind.
        if checkpoint and record:
            state = wrap_model(model).state()
            weights = checkpoint.weights | averages_in(checkpoint)
            weights |= _class_rows(state, classes, weights, record["classes"])
        report = nt.load_weights(model, weights)
    except nt.errors.NeutralTrainError as error:
        raise BadArgument(str(error), "weights") from error
    if report.missing or report.unused or any(_CLASS_LAYER not in n for n in report.mismatched):
        raise BadArgument(
            f"{source} is not a CenterNet of this kind: {report}. Set model.name to its kind, or "
            "give a classifier as model.backbone.",
            "weights",
        )
    if record:
        new = [name for name in classes if name not in record["classes"]]
        afresh = f" These start afresh: {listing(new)}." if new else ""
        return f"Weights: from {source}, with its classes matched by name.{afresh}"
    if not report.mismatched:
        return f"Weights: all from {source}. It names no classes, so they are taken in order."
    return (
        f"Weights: from {source}, but for the resized head. It has another number of classes, so "
        f"{' and '.join(report.mismatched)} start afresh."
    )


def _class_rows(
    state: Mapping[str, Any], classes: list[str], saved: Mapping[str, Array], known: list[str]
) -> dict[str, Array]:
    """Return the model's class layer, with the saved row for each class that is `known`."""
    layer = {}
    for key in (f"{_CLASS_LAYER}weight", f"{_CLASS_LAYER}bias"):
        rows = dict(zip(classes, to_numpy(state[key]), strict=True))
        rows.update(zip(known, saved[key], strict=True))
        layer[key] = np.stack([rows[name] for name in classes])
    return layer
