"""GluonCV's CenterNet with any classes, and its loss. The other backend has a twin of each."""

import functools
import warnings
from collections import OrderedDict
from collections.abc import Callable, Sequence
from typing import Any

from mxnet import autograd, nd

from neutral_train.backend.contracts import Array
from neutral_train.backend.helpers import require
from neutral_train_mxnet.blocks import Block


@functools.cache
def _undecoded() -> type:
    zoo = require("gluoncv.model_zoo.center_net", "gluoncv", "CenterNet on MXNet")

    class CenterNet(zoo.CenterNet):  # type: ignore[name-defined]
        """Returns its maps in evaluation too, where GluonCV's would decode them."""

        def hybrid_forward(self, F: Any, images: Array) -> tuple[Array, ...]:
            features = self.base_network(images)
            logits, sizes, offsets = (head(features) for head in self.heads)
            heatmap = F.sigmoid(logits)
            if autograd.is_training():
                heatmap = F.clip(heatmap, 1e-4, 1 - 1e-4)
            return heatmap, sizes, offsets

    return CenterNet


def centernet(classes: Sequence[str], depth: int, deformable: bool) -> Block:
    kind = _undecoded()
    from gluoncv.model_zoo.center_net.deconv_resnet import DeconvResnet

    heads = OrderedDict(
        heatmap={"num_output": len(classes), "bias": -2.19},
        wh={"num_output": 2},
        reg={"num_output": 2},
    )
    features = DeconvResnet(f"resnet{depth}_v1b", pretrained_base=False, use_dcnv2=deformable)
    net = kind(features, heads, classes, head_conv_channel=64)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # The backbone is initialised already.
        net.initialize()
    net(nd.zeros((1, 3, 32, 32)))[0].wait_to_read()  # Gives every parameter its shape.
    net.hybridize(static_alloc=True)
    return net


def _focal_loss(chance: Array, heatmap: Array) -> Array:
    is_peak = heatmap == 1
    on_peaks = is_peak * (1 - chance).square() * chance.log()
    elsewhere = (1 - heatmap).square().square() * chance.square() * (1 - chance).log()
    return -(on_peaks + elsewhere).sum() / nd.maximum(is_peak.sum(), 1)


def centernet_loss(size_weight: float, offset_weight: float) -> Callable[..., dict[str, Array]]:
    def loss(
        maps: Sequence[Array], heatmap: Array, sizes: Array, offsets: Array, centres: Array
    ) -> dict[str, Array]:
        num_values = nd.maximum(2 * centres.sum(), 1)

        def distance(predicted: Array, target: Array) -> Array:
            return nd.broadcast_mul((predicted - target).abs(), centres).sum() / num_values

        return {
            "heatmap_loss": _focal_loss(maps[0], heatmap),
            "size_loss": size_weight * distance(maps[1], sizes),
            "offset_loss": offset_weight * distance(maps[2], offsets),
        }

    return loss


def _area(sides: Array) -> Array:
    width, height = sides.split(2, axis=1)
    return width * height


def _giou(sizes: Array, other_sizes: Array, apart: Array) -> Array:
    """The generalised IoU of two boxes whose centres are `apart`."""
    mean, distance = (sizes + other_sizes) / 2, apart.abs()
    shared = _area(nd.minimum(mean - distance, nd.minimum(sizes, other_sizes)).relu())
    hull = _area(nd.maximum(mean + distance, nd.maximum(sizes, other_sizes)))
    union = _area(sizes) + _area(other_sizes) - shared
    return shared / union + union / hull - 1


def region_loss(box_weight: float, least_side: float) -> Callable[..., dict[str, Array]]:
    def loss(
        maps: Sequence[Array], heatmap: Array, sizes: Array, offsets: Array, centres: Array
    ) -> dict[str, Array]:
        # A clip would stop the gradient.
        guess = maps[1] + nd.stop_gradient((least_side - maps[1]).relu())
        errors = (1 - _giou(guess, sizes, maps[2] - offsets)) * centres
        return {
            "heatmap_loss": _focal_loss(maps[0], heatmap),
            "box_loss": box_weight * errors.sum() / nd.maximum(centres.sum(), 1),
        }

    return loss


MODELS: dict[str, Callable[..., Any]] = {
    "centernet": centernet,
    "centernet_loss": centernet_loss,
    "centernet_region_loss": region_loss,
}
