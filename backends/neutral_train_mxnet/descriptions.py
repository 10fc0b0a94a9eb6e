"""Gluon's layers in neutral words."""

from typing import Any

from mxnet import gluon
from mxnet.gluon import nn, rnn

from neutral_train.backend.contracts import Description
from neutral_train_mxnet.blocks import Block
from neutral_train_mxnet.numpy_mode import known_shape

_FUNCTIONS = {"softrelu": "softplus"}
_CELLS = {rnn.LSTMCell: "lstm", rnn.GRUCell: "gru", rnn.RNNCell: "rnn"}
_NORMALISATIONS = {
    nn.basic_layers._BatchNorm: "batch_norm",
    nn.LayerNorm: "layer_norm",
    nn.GroupNorm: "group_norm",
    nn.InstanceNorm: "instance_norm",
}


def describe(layer: Block) -> Description:
    if isinstance(layer, nn.Dense):
        settings = {"inputs": known_shape(layer.weight.shape)[1], "outputs": layer._units}
        return Description(
            "dense", settings | {"bias": layer.bias is not None, "flatten": layer._flatten}
        )
    if isinstance(layer, nn.conv_layers._Conv):
        return _convolution(layer, layer._kwargs)
    if isinstance(layer, nn.conv_layers._Pooling):
        return _pooling(layer._kwargs)
    if isinstance(layer, nn.Embedding):
        inputs, outputs = known_shape(layer.weight.shape)
        settings = {"inputs": inputs, "outputs": outputs, "padding_idx": None, "max_norm": None}
        return Description("embedding", settings)
    if isinstance(layer, (rnn.rnn_layer._RNNLayer, *_CELLS)):
        return _recurrent(layer)
    if isinstance(layer, nn.PReLU):
        return Description("prelu", {})
    if isinstance(layer, nn.Dropout):
        return Description("dropout", {"rate": layer._rate, "whole_channels": bool(layer._axes)})
    if isinstance(layer, gluon.loss.Loss):
        return Description("loss", {})
    for kind, name in _NORMALISATIONS.items():
        if isinstance(layer, kind):
            return _normalisation(layer, name)
    activation = _activation(layer)
    return Description("activation", activation) if activation else Description("other", {})


def _convolution(layer: Block, own: dict[str, Any]) -> Description:
    is_transposed, shape = layer._op_name == "Deconvolution", known_shape(layer.weight.shape)
    settings = {
        "inputs": shape[0] if is_transposed else shape[1] * own["num_group"],
        "outputs": own["num_filter"],
        "kernel_size": tuple(own["kernel"]),
        "stride": tuple(own["stride"]),
        "padding": tuple(own["pad"]),
        "dilation": tuple(own["dilate"]),
        "groups": own["num_group"],
        "padding_mode": "zeros",
        "bias": layer.bias is not None,
    }
    if is_transposed:
        return Description("conv_transpose", settings | {"output_padding": tuple(own["adj"])})
    return Description("conv", settings)


def _pooling(own: dict[str, Any]) -> Description:
    settings: dict[str, Any] = {"function": "max" if own["pool_type"] == "max" else "average"}
    if not own["global_pool"]:
        names = {"kernel_size": "kernel", "stride": "stride", "padding": "pad"}
        settings |= {name: tuple(own[key]) for name, key in names.items()}
        settings["ceil_mode"] = own["pooling_convention"] == "full"
        if own["pool_type"] == "avg":
            settings["count_include_pad"] = own.get("count_include_pad", True)
    return Description("pool", settings)


def _recurrent(layer: Block) -> Description:
    settings = {"inputs": layer._input_size, "outputs": layer._hidden_size}
    if isinstance(layer, tuple(_CELLS)):
        kind = next(name for cell, name in _CELLS.items() if isinstance(layer, cell))
        function = getattr(layer, "_activation", None)
    else:
        kind, _, function = layer._mode.partition("_")
        settings |= {"num_layers": layer._num_layers, "bidirectional": layer._dir == 2}
        settings |= {"batch_first": layer._layout == "NTC", "dropout": layer._dropout}
    return Description(kind, settings | ({"function": function} if kind == "rnn" else {}))


def _normalisation(layer: Block, kind: str) -> Description:
    own = layer._kwargs
    settings = {"epsilon": own["eps"]}
    if kind == "group_norm":  # Its parameters have one entry for each group, not each channel.
        settings["groups"] = own["num_groups"]
    else:
        settings["inputs"] = known_shape(layer.gamma.shape)[0]
    if kind == "batch_norm":
        settings |= {"momentum": 1 - own["momentum"], "biased_variance": True}
        settings["ignores_scale"] = own["fix_gamma"]
    # Such a parameter exists all the same, and keeps its first value.
    roles = (("weight", layer.gamma, "scale"), ("bias", layer.beta, "center"))
    fixed = [role for role, p, option in roles if not p._differentiable or own.get(option) is False]
    return Description(kind, settings | {"fixed": fixed})


def _activation(layer: Block) -> dict[str, Any] | None:
    if isinstance(layer, nn.Activation):
        return {"function": _FUNCTIONS.get(layer._act_type, layer._act_type)}
    if isinstance(layer, nn.LeakyReLU):
        return {"function": "leaky_relu", "negative_slope": layer._alpha}
    if isinstance(layer, nn.ELU):
        return {"function": "elu", "alpha": layer._alpha}
    if isinstance(layer, nn.GELU):
        return {"function": "gelu", "approximate": "none"}
    if isinstance(layer, nn.Swish) and layer._beta == 1:
        return {"function": "silu"}
    return {"function": "selu"} if isinstance(layer, nn.SELU) else None
