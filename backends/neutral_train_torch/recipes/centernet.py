"""The twins of GluonCV's CenterNet and its loss. The layers have GluonCV's names."""

from collections import OrderedDict
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from neutral_train_torch.deformable import deform_conv2d
from neutral_train_torch.recipes.resnet import resnet_features


class DeformableConv(nn.Module):
    """Gluon's 3x3 ModulatedDeformableConvolution. It starts as a plain convolution."""

    def __init__(self, in_channels: int, out_channels: int) -> None:
        super().__init__()
        plain = nn.Conv2d(in_channels, out_channels, 3)
        self.deformable_conv_weight = plain.weight
        self.deformable_conv_bias = nn.Parameter(torch.zeros(out_channels))
        self.offset_weight = nn.Parameter(torch.zeros(27, in_channels, 3, 3))
        self.offset_bias = nn.Parameter(torch.zeros(27))

    def forward(self, x: Tensor) -> Tensor:
        steering = nn.functional.conv2d(x, self.offset_weight, self.offset_bias, padding=1)
        offset, mask = steering[:, :18], 2 * steering[:, 18:].sigmoid()
        weight, bias = self.deformable_conv_weight, self.deformable_conv_bias
        return deform_conv2d(x, offset, mask, weight, bias, padding=(1, 1))


def _convolution(in_channels: int, out_channels: int, kernel: int, bias: float = 0.0) -> nn.Conv2d:
    layer = nn.Conv2d(in_channels, out_channels, kernel, padding=kernel // 2)
    assert layer.bias is not None
    nn.init.constant_(layer.bias, bias)
    return layer


class CenterNet(nn.Module):
    def __init__(self, classes: Sequence[str], depth: int, deformable: bool) -> None:
        super().__init__()
        self.classes = classes
        resnet, channels = resnet_features(depth)
        deconv = nn.Sequential()
        for width in (256, 128, 64):
            first = (
                DeformableConv(channels, width) if deformable else _convolution(channels, width, 3)
            )
            for layer in (first, nn.ConvTranspose2d(width, width, 4, 2, 1, bias=False)):
                deconv.extend([layer, nn.BatchNorm2d(width), nn.ReLU(inplace=True)])
            channels = width
        self.base_network = nn.Sequential(OrderedDict(base_network=resnet, deconv=deconv))
        self.heads = nn.ModuleList(
            nn.Sequential(
                _convolution(64, 64, 3), nn.ReLU(inplace=True), _convolution(64, outputs, 1, bias)
            )
            for outputs, bias in ((len(classes), -2.19), (2, 0.0), (2, 0.0))
        )
        self.to(memory_format=torch.channels_last)  # type: ignore[call-overload]  # It is faster.

    def forward(self, images: Tensor) -> tuple[Tensor, ...]:
        features = self.base_network(images)
        logits, sizes, offsets = (head(features) for head in self.heads)
        # In 16 bits the upper limit would round to 1, and the loss takes log(1 - heatmap).
        heatmap = logits.to(torch.promote_types(logits.dtype, torch.float32)).sigmoid()
        return heatmap.clamp(1e-4, 1 - 1e-4) if self.training else heatmap, sizes, offsets


def _focal_loss(chance: Tensor, heatmap: Tensor) -> Tensor:
    is_peak = heatmap == 1
    focal = torch.where(
        is_peak,
        (1 - chance) ** 2 * chance.log(),
        (1 - heatmap) ** 4 * chance**2 * (1 - chance).log(),
    )
    return -focal.sum() / is_peak.sum().clamp(min=1)


def centernet_loss(size_weight: float, offset_weight: float) -> Callable[..., dict[str, Tensor]]:
    def loss(
        maps: Sequence[Tensor], heatmap: Tensor, sizes: Tensor, offsets: Tensor, centres: Tensor
    ) -> dict[str, Tensor]:
        weights = centres / (2 * centres.sum()).clamp(min=1)
        return {
            "heatmap_loss": _focal_loss(maps[0], heatmap),
            "size_loss": size_weight * ((maps[1] - sizes).abs() * weights).sum(),
            "offset_loss": offset_weight * ((maps[2] - offsets).abs() * weights).sum(),
        }

    return loss


def _area(sides: Tensor) -> Tensor:
    return sides[:, :1] * sides[:, 1:]


def _giou(sizes: Tensor, other_sizes: Tensor, apart: Tensor) -> Tensor:
    """The generalised IoU of two boxes whose centres are `apart`."""
    mean, distance = (sizes + other_sizes) / 2, apart.abs()
    shared = _area(torch.minimum(mean - distance, torch.minimum(sizes, other_sizes)).relu())
    hull = _area(torch.maximum(mean + distance, torch.maximum(sizes, other_sizes)))
    union = _area(sizes) + _area(other_sizes) - shared
    return shared / union + union / hull - 1


def region_loss(box_weight: float, least_side: float) -> Callable[..., dict[str, Tensor]]:
    def loss(
        maps: Sequence[Tensor], heatmap: Tensor, sizes: Tensor, offsets: Tensor, centres: Tensor
    ) -> dict[str, Tensor]:
        guess = maps[1].to(sizes.dtype)  # An area may not fit in 16 bits.
        guess = guess + (least_side - guess).relu().detach()  # A clamp would stop its gradient.
        errors = (1 - _giou(guess, sizes, maps[2] - offsets)) * centres
        return {
            "heatmap_loss": _focal_loss(maps[0], heatmap),
            "box_loss": box_weight * errors.sum() / centres.sum().clamp(min=1),
        }

    return loss


MODELS: dict[str, Callable[..., Any]] = {
    "centernet": CenterNet,
    "centernet_loss": centernet_loss,
    "centernet_region_loss": region_loss,
}
