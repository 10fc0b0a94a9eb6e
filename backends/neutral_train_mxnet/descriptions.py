"""Gluon's layers in neutral words."""

import ast
import re
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from mxnet import gluon
from mxnet.gluon import nn, rnn

from neutral_train.backend.contracts import Description, Shape
from neutral_train_mxnet.blocks import Block, Parameter
from neutral_train_mxnet.graphs import Json
from neutral_train_mxnet.numpy_mode import known_shape

_FUNCTIONS = {"softrelu": "softplus", "leaky": "leaky_relu"}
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
        return _convolution(
            layer._op_name, layer.weight.shape, layer.bias is not None, layer._kwargs
        )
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


def _convolution(operator: str, shape: Shape, has_bias: bool, own: dict[str, Any]) -> Description:
    is_transposed, shape = operator == "Deconvolution", known_shape(shape)
    settings = {
        "inputs": shape[0] if is_transposed else shape[1] * own["num_group"],
        "outputs": own["num_filter"],
        "kernel_size": tuple(own["kernel"]),
        "stride": tuple(own["stride"]),
        "padding": tuple(own["pad"]),
        "dilation": tuple(own["dilate"]),
        "groups": own["num_group"],
        "padding_mode": "zeros",
        "bias": has_bias,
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


def describe_node(node: Json, weights: Mapping[str, Parameter]) -> Description:
    """Describe an operator of an imported graph. What it leaves out is the operator's default."""
    operator, own = node["op"], {key: _parsed(text) for key, text in node["attrs"].items()}
    shape = next((each.shape for each in weights.values()), None) or (0, 0)
    if operator == "FullyConnected" and "weight" in weights:
        settings = {"inputs": shape[-1], "outputs": own["num_hidden"], "bias": "bias" in weights}
        return Description("dense", settings | {"flatten": bool(own.get("flatten", True))})
    if operator in ("Convolution", "Deconvolution") and "weight" in weights and shape[1:]:
        window = _window(own, stride=1, pad=0, dilate=1, adj=0)
        own = {"num_group": 1} | own | window
        return _convolution(operator, shape, "bias" in weights, own)
    if operator == "Pooling" and own.get("pool_type", "max") in ("max", "avg"):
        defaults = {"pool_type": "max", "global_pool": False, "pooling_convention": "valid"}
        return _pooling(defaults | own | _window(own, stride=1, pad=0))
    if operator == "Embedding":
        settings = {"inputs": own["input_dim"], "outputs": own["output_dim"]}
        return Description("embedding", settings | {"padding_idx": None, "max_norm": None})
    if operator == "RNN" and len(weights) > 1:
        kind, _, function = own["mode"].partition("_")
        settings = {"outputs": own["state_size"], "num_layers": own["num_layers"]}
        settings |= {"bidirectional": bool(own.get("bidirectional")), "dropout": own.get("p", 0)}
        return Description(kind, settings | ({"function": function} if function else {}))
    if operator == "Dropout":
        settings = {"rate": own.get("p", 0.5), "whole_channels": bool(own.get("axes"))}
        return Description("dropout", settings)
    if operator in ("BatchNorm", "BatchNorm_v1", "_contrib_SyncBatchNorm"):
        ignores = bool(own.get("fix_gamma", True))
        settings = {"epsilon": own.get("eps", 1e-3), "inputs": shape[0], "ignores_scale": ignores}
        settings |= {"momentum": 1 - own.get("momentum", 0.9), "biased_variance": True}
        return Description("batch_norm", settings | {"fixed": ["weight"] * ignores})
    if operator in ("LayerNorm", "InstanceNorm", "GroupNorm"):
        kind = f"{operator.removesuffix('Norm').lower()}_norm"
        size = (
            {"groups": own.get("num_groups", 1)} if kind == "group_norm" else {"inputs": shape[0]}
        )
        epsilon = own.get("eps", 1e-3 if kind == "instance_norm" else 1e-5)
        return Description(kind, {"epsilon": epsilon, **size, "fixed": []})
    if operator in ("Activation", "LeakyReLU", "relu", "sigmoid", "tanh"):
        function = str(own.get("act_type", "leaky" if operator == "LeakyReLU" else operator))
        if function == "prelu":
            return Description("prelu", {})
        slope = {"leaky": "negative_slope", "elu": "alpha"}.get(function)
        settings = {slope: own.get("slope", 0.25)} if slope else {}
        return Description(
            "activation", {"function": _FUNCTIONS.get(function, function)} | settings
        )
    return Description("other", {})


def _parsed(text: str) -> Any:
    with suppress(ValueError, SyntaxError):
        return ast.literal_eval(re.sub(r"(?<=\d)L", "", text))
    return {"true": True, "false": False}.get(text, text)


def _window(own: dict[str, Any], **defaults: int) -> dict[str, Any]:
    def sides(key: str) -> tuple[int, ...]:
        given = own.get(key) or ()
        return tuple(given) if isinstance(given, (tuple, list)) else (given,)

    kernel = sides("kernel")
    return {"kernel": kernel} | {k: sides(k) or (n,) * len(kernel) for k, n in defaults.items()}
