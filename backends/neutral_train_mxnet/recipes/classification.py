"""The built-in classifiers. Each has a twin of the same layout in the other backend."""

from collections.abc import Callable, Sequence

import mxnet as mx
from mxnet.gluon import nn

from neutral_train_mxnet.blocks import Block


def cnn(
    input_shape: Sequence[int], num_classes: int, width: int, hidden: int, dropout: float
) -> Block:
    layers = []
    for channels in (width, 2 * width):
        layers += [
            nn.Conv2D(channels, 3, padding=1, use_bias=False),
            nn.BatchNorm(),
            nn.Activation("relu"),
            nn.MaxPool2D(2),
        ]
    return _initialised([*layers, *_head(num_classes, hidden, dropout)])


def mlp(input_shape: Sequence[int], num_classes: int, hidden: int, dropout: float) -> Block:
    return _initialised(_head(num_classes, hidden, dropout))


def _head(num_classes: int, hidden: int, dropout: float) -> list[Block]:
    return [
        nn.Flatten(),
        nn.Dense(hidden),
        nn.Activation("relu"),
        nn.Dropout(dropout),
        nn.Dense(num_classes),
    ]


def _initialised(layers: list[Block]) -> Block:
    net = nn.HybridSequential()
    net.add(*layers)
    net.initialize(mx.init.Xavier("uniform", "in", 1))  # The range of PyTorch's default.
    net.hybridize()
    return net


MODELS: dict[str, Callable[..., Block]] = {"cnn": cnn, "mlp": mlp}
