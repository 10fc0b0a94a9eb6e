"""The built-in classifiers. Each has a twin of the same layout in the other backend."""

import math
from collections.abc import Callable, Sequence

from torch import nn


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


MODELS: dict[str, Callable[..., nn.Module]] = {"cnn": cnn, "mlp": mlp}
