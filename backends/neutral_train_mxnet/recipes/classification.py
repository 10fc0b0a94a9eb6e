"""The built-in classifiers. cnn, mlp and resnet have twins in the other backend."""

import warnings
from collections.abc import Callable, Sequence
from typing import Any

import mxnet as mx
from mxnet.gluon import nn

from neutral_train.backend.contracts import Array
from neutral_train.backend.helpers import BadArgument
from neutral_train_mxnet.blocks import Block
from neutral_train_mxnet.symbol_model import load
from neutral_train_mxnet.zoo import build as build_from_zoo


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


def resnet(input_shape: Sequence[int], num_classes: int, depth: int) -> Block:
    return gluoncv(input_shape, num_classes, f"resnet{depth}_v1b")


def gluoncv(input_shape: Sequence[int], num_classes: int, zoo: str) -> Block:
    return _ready(build_from_zoo(zoo, classes=num_classes), input_shape, num_classes)


def symbol(
    input_shape: Sequence[int], num_classes: int, file: str, params: str | None, output: str
) -> Block:
    """A saved graph up to the layer `output`, under a new head."""
    net = nn.HybridSequential()
    net.add(load(file, params, output), _Averaged(), nn.Dense(num_classes))
    return _ready(net, input_shape, num_classes)


class _Averaged(nn.HybridBlock):
    """Over height and width, if the features have them."""

    def hybrid_forward(self, F: Any, features: Array) -> Array:
        spread = F.reshape(F.expand_dims(features, -1), (0, 0, -1))
        return F.mean(spread, axis=2)


def _ready(net: Block, input_shape: Sequence[int], num_classes: int) -> Block:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # Some parts are initialised already.
        net.initialize(mx.init.Xavier("uniform", "in", 1))
    try:
        shape = net(mx.nd.zeros((1, 3, *input_shape[1:]))).asnumpy().shape
    except (mx.MXNetError, AttributeError) as error:
        raise BadArgument(
            f"this model is no classifier of images of {input_shape[1]} by {input_shape[2]}: "
            f"{str(error).strip().splitlines()[-1]} Set data.size to the one that it is made for.",
            "name",
        ) from error
    if shape != (1, num_classes):
        raise BadArgument(
            f"this model gives {shape[1:]} for an image, so it is no classifier.", "name"
        )
    net.hybridize(static_alloc=True)
    return net


MODELS: dict[str, Callable[..., Block]] = {
    each.__name__: each for each in (cnn, mlp, resnet, gluoncv, symbol)
}
