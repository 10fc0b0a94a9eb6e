"""CenterNet and its loss, as twins with interchangeable weights on each backend."""

import re
from collections.abc import Sequence
from typing import Any

from neutral_train.backend.registry import get_backend
from neutral_train.utils.checks import BadArgument, check_choice, check_number

__all__ = ["build_loss", "build_model"]

_NAMES = [f"resnet{depth}_v1b{kind}" for kind in ("", "_dcnv2") for depth in (18, 50, 101)]
_LEAST_SIDE = 0.1  # In cells. A smaller guess counts as this, so that every box has an area.


def build_model(classes: Sequence[str], name: str = "resnet18_v1b", *, backend: str) -> Any:
    """Return an untrained CenterNet with GluonCV's layers and names.

    In both modes it returns the heatmap, the sizes and the offsets, at a quarter of the input's
    height and width.

    Args:
        classes: The classes' names, one for each channel of the heatmap.
        name: "resnet18_v1b", "resnet50_v1b" or "resnet101_v1b", each also with "_dcnv2". Or
            GluonCV's name for one, such as "center_net_resnet50_v1b_coco".
        backend: "torch" or "mxnet".

    Example:
        >>> model = build_model(["cat", "dog"], backend="torch")  # doctest: +SKIP
        >>> heatmap, sizes, offsets = nt.predict(model, np.zeros((1, 3, 64, 96)))  # doctest: +SKIP
        >>> heatmap.shape  # doctest: +SKIP
        (1, 2, 16, 24)
    """
    if isinstance(classes, str) or not hasattr(classes, "__len__") or not len(classes):
        raise BadArgument(f"classes must be a list of names, not {classes!r}.", "classes")
    name = _short_name(name)
    depth = int(name.removeprefix("resnet").partition("_")[0])
    return _builtin(backend, "centernet")(list(classes), depth, name.endswith("dcnv2"))


def build_loss(size_weight: float = 0.1, offset_weight: float = 1.0, *, backend: str) -> Any:
    """Return `loss(maps, heatmap, sizes, offsets, centres)`, which gives a dict of three terms.

    `centres` has one channel, and is 1 where `sizes` and `offsets` hold an object's.

    Args:
        size_weight: Of the L1 loss on the boxes' sizes. The heatmap's focal loss has weight 1.
        offset_weight: Of the L1 loss on the centres' offsets within their cells.
        backend: "torch" or "mxnet".
    """
    weights = check_number("size_weight", size_weight), check_number("offset_weight", offset_weight)
    return _builtin(backend, "centernet_loss")(*weights)


def build_region_loss(box_weight: float = 5.0, *, backend: str) -> Any:
    """TTFNet's loss, for `encode_regions`: the focal loss, and 1 less the boxes' GIoU."""
    weight = check_number("box_weight", box_weight)
    return _builtin(backend, "centernet_region_loss")(weight, _LEAST_SIDE)


def _short_name(name: object) -> str:
    short = re.sub(r"^center_net_|_(voc|coco)$", "", str(name).lower())
    return check_choice("name", re.sub(r"^(resnet\d+)(?=$|_dcnv2)", r"\1_v1b", short), _NAMES)


def _builtin(backend: str, name: str) -> Any:
    factory = get_backend(backend).builtin_model(name)
    if factory is None:
        raise BadArgument(f"the {backend} backend has no built-in CenterNet.", "backend")
    return factory
