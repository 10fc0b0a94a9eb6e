"""The built-in classifiers. Each has a twin of the same layout in the other backend."""

import math
from collections import OrderedDict
from collections.abc import Callable, Sequence

import torch
from torch import nn

from neutral_train_torch.recipes.resnet import resnet_features


def cnn(
    input_shape: Sequence[int], num_classes: int, width: int, hidden: int, dropout: float
) -> nn.Module:
    channels, height, image_width = input_shape
    layers: list[nn.Module] = []
    for out_channels in (width, 2 * width):
        layers += [
            nn.Conv2d(channels, out_channels, 3, padding=1, bias=False),
            nn.BatchNorm2d(out_channels),
            nn.ReLU(),
            nn.MaxPool2d(2),
        ]
        channels = out_channels
    features = channels * (height // 4) * (image_width // 4)
    return nn.Sequential(*layers, *mlp([features], num_classes, hidden, dropout))


def mlp(input_shape: Sequence[int], num_classes: int, hidden: int, dropout: float) -> nn.Sequential:
    return nn.Sequential(
        nn.Flatten(),
        nn.Linear(math.prod(input_shape), hidden),
        nn.ReLU(),
        nn.Dropout(dropout),
        nn.Linear(hidden, num_classes),
    )


def resnet(input_shape: Sequence[int], num_classes: int, depth: int) -> nn.Module:
    """With the names that torchvision, timm and GluonCV's v1b give its layers."""
    features, channels = resnet_features(depth)
    names = ["conv1", "bn1", "relu", "maxpool", *(f"layer{n}" for n in (1, 2, 3, 4))]
    layers = OrderedDict(zip(names, features, strict=True))
    layers.update(avgpool=nn.AdaptiveAvgPool2d(1), flat=nn.Flatten())
    model = nn.Sequential(layers | {"fc": nn.Linear(channels, num_classes)})
    return model.to(memory_format=torch.channels_last)  # type: ignore[call-overload,no-any-return]


MODELS: dict[str, Callable[..., nn.Module]] = {"cnn": cnn, "mlp": mlp, "resnet": resnet}
