"""Gluon's layers in neutral words."""

from typing import Any

from mxnet import gluon
from mxnet.gluon import nn, rnn

from neutral_train.backend.contracts import Description
from neutral_train_mxnet.blocks import Block

_FUNCTIONS = {"softrelu": "softplus"}
_CELLS = {rnn.LSTMCell: "lstm", rnn.GRUCell: "gru", rnn.RNNCell: "rnn"}
_NORMALISATIONS = {
    nn.basic_layers._BatchNorm: "batch_norm",
    nn.LayerNorm: "layer_norm",
    nn.GroupNorm: "group_norm",
    nn.InstanceNorm: "instance_norm",
}


def describe(block: Block) -> Description:
    if isinstance(block, nn.Dense):
        settings = {"inputs": block.weight.shape[1], "outputs": block._units}
        return Description(
            "dense", settings | {"bias": block.bias is not None, "flatten": block._flatten}
        )
    if isinstance(block, nn.conv_layers._Conv):
        return _convolution(block, block._kwargs)
    if isinstance(block, nn.conv_layers._Pooling):
        return _pooling(block._kwargs)
    if isinstance(block, nn.Embedding):
        inputs, outputs = block.weight.shape
        settings = {"inputs": inputs, "outputs": outputs, "padding_idx": None, "max_norm": None}
        return Description("embedding", settings)
    if isinstance(block, (rnn.rnn_layer._RNNLayer, *_CELLS)):
        return _recurrent(block)
    if isinstance(block, nn.PReLU):
        return Description("prelu", {})
    if isinstance(block, nn.Dropout):
        return Description("dropout", {"rate": block._rate, "whole_channels": bool(block._axes)})
    if isinstance(block, gluon.loss.Loss):
        return Description("loss", {})
    for kind, name in _NORMALISATIONS.items():
        if isinstance(block, kind):
            return _normalisation(block, name)
    activation = _activation(block)
    return Description("activation", activation) if activation else Description("other", {})


def _convolution(block: Block, own: dict[str, Any]) -> Description:
    is_transposed, shape = block._op_name == "Deconvolution", block.weight.shape
    settings = {
        "inputs": shape[0] if is_transposed else shape[1] * own["num_group"],
        "outputs": own["num_filter"],
        "kernel_size": tuple(own["kernel"]),
        "stride": tuple(own["stride"]),
        "padding": tuple(own["pad"]),
        "dilation": tuple(own["dilate"]),
        "groups": own["num_group"],
        "padding_mode": "zeros",
        "bias": block.bias is not None,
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


def _recurrent(block: Block) -> Description:
    settings = {"inputs": block._input_size, "outputs": block._hidden_size}
    if isinstance(block, tuple(_CELLS)):
        kind = next(name for cell, name in _CELLS.items() if isinstance(block, cell))
        function = getattr(block, "_activation", None)
    else:
        kind, _, function = block._mode.partition("_")
        settings |= {"num_layers": block._num_layers, "bidirectional": block._dir == 2}
        settings |= {"batch_first": block._layout == "NTC", "dropout": block._dropout}
    return Description(kind, settings | ({"function": function} if kind == "rnn" else {}))


def _normalisation(block: Block, kind: str) -> Description:
    own = block._kwargs
    settings = {"epsilon": own["eps"]}
    if kind == "group_norm":  # Its parameters have one entry for each group, not each channel.
        settings["groups"] = own["num_groups"]
    else:
        settings["inputs"] = block.gamma.shape[0]
    if kind == "batch_norm":
        settings |= {"momentum": 1 - own["momentum"], "biased_variance": True}
        settings["ignores_scale"] = own["fix_gamma"]
    # Such a parameter exists all the same, and keeps its first value.
    fixed = [
        role
        for role, p in (("weight", block.gamma), ("bias", block.beta))
        if _is_off(block, role, p)
    ]
    return Description(kind, settings | {"fixed": fixed})


def _is_off(block: Block, role: str, parameter: Any) -> bool:
    option = {"weight": "scale", "bias": "center"}[role]
    return not parameter._differentiable or block._kwargs.get(option) is False


def _activation(block: Block) -> dict[str, Any] | None:
    if isinstance(block, nn.Activation):
        return {"function": _FUNCTIONS.get(block._act_type, block._act_type)}
    if isinstance(block, nn.LeakyReLU):
        return {"function": "leaky_relu", "negative_slope": block._alpha}
    if isinstance(block, nn.ELU):
        return {"function": "elu", "alpha": block._alpha}
    if isinstance(block, nn.GELU):
        return {"function": "gelu", "approximate": "none"}
    if isinstance(block, nn.Swish) and block._beta == 1:
        return {"function": "silu"}
    return {"function": "selu"} if isinstance(block, nn.SELU) else None
