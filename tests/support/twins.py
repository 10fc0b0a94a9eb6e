"""The same models in either framework. `mistake` names a slip that a port might make."""

import numpy as np

from support import kit_for


class TorchParts:
    def __init__(self):
        import torch
        from torch import nn

        self.torch, self.nn, self.module = torch, nn, kit_for("torch").module
        self.dense, self.embedding, self.dropout = nn.Linear, nn.Embedding, nn.Dropout
        self.layer_norm, self.group_norm, self.prelu = nn.LayerNorm, nn.GroupNorm, nn.PReLU

    def conv(self, inputs, outputs, kernel=3, stride=1, padding=1, dilation=1, bias=False):
        return self.nn.Conv2d(inputs, outputs, kernel, stride, padding, dilation, bias=bias)

    def deconv(self, inputs, outputs):
        return self.nn.ConvTranspose2d(inputs, outputs, 4, 2, 1)

    def batch_norm(self, channels, eps=1e-5, momentum=0.1, scale=True):
        return self.nn.BatchNorm2d(channels, eps, momentum)

    def instance_norm(self, channels):
        return self.nn.InstanceNorm2d(channels, affine=True)

    def activation(self, name):
        kinds = {"relu": "ReLU", "tanh": "Tanh", "gelu": "GELU", "leaky": "LeakyReLU"}
        return getattr(self.nn, kinds[name])()

    def average(self, counts_padding=True):
        return self.nn.AvgPool2d(3, 1, 1, count_include_pad=counts_padding)

    def max_pool(self, ceil_mode=False):
        return self.nn.MaxPool2d(3, 2, ceil_mode=ceil_mode)

    def recurrent(self, kind, inputs, hidden, batch_first=True, **options):
        return getattr(self.nn, kind)(inputs, hidden, batch_first=batch_first, **options)

    def run(self, layer, inputs):
        return layer(inputs)[0]

    def resize(self, inputs, size, corners):
        return self.nn.functional.interpolate(inputs, size, mode="bilinear", align_corners=corners)

    def permute(self, inputs, *axes):
        return inputs.permute(*axes)

    def attend(self, queries, keys, values, scale, axis):
        return (queries @ keys.transpose(1, 2) * scale).softmax(axis) @ values

    def tied_head(self, embedding):
        head = self.nn.Linear(*embedding.weight.shape[::-1], bias=False)
        head.weight = embedding.weight
        return head

    def ready(self, model):
        return model


class GluonParts:
    def __init__(self):
        self.module = kit_for("mxnet").module
        import mxnet as mx

        self.mx, self.nn, self.nd = mx, mx.gluon.nn, mx.nd
        self.embedding, self.dropout, self.prelu = self.nn.Embedding, self.nn.Dropout, self.nn.PReLU

    def dense(self, inputs, outputs, bias=True):
        return self.nn.Dense(outputs, use_bias=bias, flatten=False)

    def conv(self, inputs, outputs, kernel=3, stride=1, padding=1, dilation=1, bias=False):
        return self.nn.Conv2D(outputs, kernel, stride, padding, dilation, use_bias=bias)

    def deconv(self, inputs, outputs):
        return self.nn.Conv2DTranspose(outputs, 4, 2, 1)

    def batch_norm(self, channels, eps=1e-5, momentum=0.1, scale=True):
        return self.nn.BatchNorm(epsilon=eps, momentum=1 - momentum, scale=scale)

    def instance_norm(self, channels):
        return self.nn.InstanceNorm(scale=True)

    def layer_norm(self, width, eps=1e-5):
        return self.nn.LayerNorm(epsilon=eps)

    def group_norm(self, groups, channels):
        return self.nn.GroupNorm(groups)

    def activation(self, name):
        own = {"gelu": self.nn.GELU, "leaky": lambda: self.nn.LeakyReLU(0.01)}
        return own[name]() if name in own else self.nn.Activation(name)

    def average(self, counts_padding=True):
        return self.nn.AvgPool2D(3, 1, 1, count_include_pad=counts_padding)

    def max_pool(self, ceil_mode=False):
        return self.nn.MaxPool2D(3, 2, ceil_mode=ceil_mode)

    def recurrent(self, kind, inputs, hidden, batch_first=True, **options):
        return getattr(self.mx.gluon.rnn, kind)(
            hidden, layout="NTC" if batch_first else "TNC", **options
        )

    def run(self, layer, inputs):
        return layer(inputs)

    def resize(self, inputs, size, corners):
        return self.nd.contrib.BilinearResize2D(
            inputs, height=size, width=size, align_corners=corners
        )

    def permute(self, inputs, *axes):
        return inputs.transpose(axes)

    def attend(self, queries, keys, values, scale, axis):
        scores = self.nd.batch_dot(queries, keys, transpose_b=True) * scale
        return self.nd.batch_dot(scores.softmax(axis=axis), values)

    def tied_head(self, embedding):
        count, width = embedding.weight.shape
        return self.nn.Dense(
            count, use_bias=False, flatten=False, in_units=width, params=embedding.params
        )

    def ready(self, model):
        model.initialize(self.mx.init.Xavier())
        return model


def parts_of(backend):
    return {"torch": TorchParts, "mxnet": GluonParts}[backend]()


def mlp(p, mistake=None):
    def forward(net, x):
        x = net.first(x)
        x = x if mistake == "no activation layer" else net.act(x)
        x = net.drop(x).detach() if mistake == "detach" else net.drop(x)
        x = net.second(x)
        x = {"functional activation": x.sigmoid, "no functional activation": lambda: x}.get(
            mistake, x.tanh
        )()
        x = net.last(x * 2 if mistake == "scale" else x)
        if mistake == "equal means":
            return p.permute(p.permute(x, 1, 0).reshape(x.shape), 0, 1)
        return x

    layers = {
        "first": p.dense(6, 12),
        "act": p.activation("leaky" if mistake == "activation" else "relu"),
        "drop": p.dropout(0.2 if mistake == "dropout" else 0.5),
        "second": p.dense(12, 9 if mistake == "width" else 12, bias=mistake != "bias"),
        "last": p.dense(9 if mistake == "width" else 12, 3),
    }
    return p.ready(p.module(forward, **layers))


def cnn(p, mistake=None):
    def forward(net, x):
        x = net.stem(x)
        x = net.act(x if mistake == "missing norm" else net.stem_norm(x))
        if mistake == "shortcut first":
            short = net.short_norm(net.short(x))
        main = net.norm2(net.conv2(net.norm1(net.conv1(x)).relu()))
        if mistake != "shortcut first":
            short = net.short_norm(net.short(x))
        x = (main + short).relu()
        inner = net.conv3(x)
        x = net.average(inner if mistake == "no residual" else x + inner)
        x = net.conv4(p.resize(x, 10, mistake == "corners"))
        x = net.pool(x)[:, :, :4, :4] if mistake != "ceil mode" else net.pool(x)[:, :, 1:, 1:]
        x = p.permute(x, 0, 2, 3, 1) if mistake == "flatten order" else x
        return net.head(x.reshape(x.shape[0], -1))

    dilated = {"padding": 2, "dilation": 2} if mistake == "dilation" else {}
    layers = {
        "stem": p.conv(3, 4, padding=0 if mistake == "padding" else 1),
        "stem_norm": p.batch_norm(4),
        "act": p.activation("relu"),
        "conv1": p.conv(4, 6, stride=2),
        "norm1": p.batch_norm(6, eps=1e-3 if mistake == "epsilon" else 1e-5),
        "conv2": p.conv(6, 6, **dilated),
        "norm2": p.batch_norm(6, momentum=0.9 if mistake == "momentum" else 0.1),
        "short": p.conv(4, 6, 1, 2, 0),
        "short_norm": p.batch_norm(6),
        "conv3": p.conv(6, 6, bias=True),
        "average": p.average(mistake != "average padding"),
        "conv4": p.conv(6, 2, *((5, 1, 2) if mistake == "kernel" else ())),
        "pool": p.max_pool(mistake == "ceil mode"),
        "head": p.dense(32, 3),
    }
    if mistake == "missing norm":
        del layers["stem_norm"]
    if mistake == "shortcut first":  # No mistake, but neither order pairs it.
        layers = dict(reversed(layers.items()))
    return p.ready(p.module(forward, **layers))


def lstm(p, mistake=None):
    def forward(net, tokens):
        states = p.run(net.gru, p.run(net.lstm, net.embed(tokens)))
        return net.head(states[:, 0 if mistake == "first step" else -1])

    embed = p.embedding(11, 5)
    layers = {
        "lstm": p.recurrent("LSTM", 5, 4, mistake != "layout", num_layers=2, bidirectional=True),
        "gru": p.recurrent("GRU", 8, 5),
        "head": p.dense(5, 11, bias=False) if mistake == "untied" else p.tied_head(embed),
    }
    return p.ready(p.module(forward, embed=embed, **layers))


def transformer(p, mistake=None):
    def forward(net, tokens):
        x = net.embed(tokens)
        y = net.norm1(x)
        if mistake == "key first":
            keys, queries = net.key(y), net.query(y)
        else:
            queries, keys = net.query(y), net.key(y)
        scale, axis = (
            1 if mistake == "attention scale" else 8**-0.5,
            1 + (mistake != "softmax axis"),
        )
        x = x + net.out(p.attend(queries, keys, net.value(y), scale, axis))
        return net.head(x + net.down(net.act(net.up(net.norm2(x)))))

    layers = {name: p.dense(8, 8) for name in ("query", "key", "value", "out")}
    layers |= {"embed": p.embedding(11, 8), "norm1": p.layer_norm(8), "up": p.dense(8, 16)}
    layers |= {
        "norm2": p.layer_norm(8, 1e-6 if mistake == "epsilon" else 1e-5),
        "down": p.dense(16, 8),
    }
    layers |= {
        "act": p.activation("relu" if mistake == "activation" else "gelu"),
        "head": p.dense(8, 3),
    }
    if mistake == "key first":
        layers = dict(reversed(layers.items()))
    return p.ready(p.module(forward, **layers))


def decoder(p, mistake=None):
    def forward(net, x):
        return net.instance(net.conv(net.prelu(net.group(net.deconv(x)))))

    layers = {"deconv": p.deconv(3, 4), "group": p.group_norm(2, 4), "prelu": p.prelu()}
    return p.ready(p.module(forward, **layers, conv=p.conv(4, 2), instance=p.instance_norm(2)))


def example_for(family, seed=0):
    generator = np.random.RandomState(seed)
    if family in (lstm, transformer):
        return generator.randint(11, size=(4, 6))
    return generator.randn(*((4, 6) if family is mlp else (2, 3, 12, 12))).astype("float32")


def nested(p, model):
    """The same model under other names."""
    return p.module(lambda net, x: net.body(x), body=model)
