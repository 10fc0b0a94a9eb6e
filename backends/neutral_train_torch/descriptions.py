"""PyTorch's layers in neutral words."""

from typing import Any

from torch import nn
from torch.nn.modules import batchnorm, conv, dropout, instancenorm, loss

from neutral_train.backend.contracts import Description

_ACTIVATIONS = {
    nn.ReLU: "relu",
    nn.ReLU6: "relu6",
    nn.LeakyReLU: "leaky_relu",
    nn.Tanh: "tanh",
    nn.Sigmoid: "sigmoid",
    nn.GELU: "gelu",
    nn.ELU: "elu",
    nn.SELU: "selu",
    nn.SiLU: "silu",
    nn.Softplus: "softplus",
    nn.Softsign: "softsign",
    nn.Hardswish: "hardswish",
    nn.Hardsigmoid: "hardsigmoid",
    nn.Mish: "mish",
}


def _taken(layer: nn.Module, *names: str) -> dict[str, Any]:
    return {name: getattr(layer, name) for name in names if hasattr(layer, name)}


def describe(layer: nn.Module) -> Description:
    if isinstance(layer, nn.Linear):
        settings = {"inputs": layer.in_features, "outputs": layer.out_features}
        return Description("dense", settings | {"bias": layer.bias is not None})
    if isinstance(layer, conv._ConvNd):
        return _convolution(layer)
    if isinstance(layer, nn.Embedding):
        settings = {"inputs": layer.num_embeddings, "outputs": layer.embedding_dim}
        return Description("embedding", settings | _taken(layer, "padding_idx", "max_norm"))
    if isinstance(layer, (nn.RNNBase, nn.RNNCellBase)):
        return _recurrent(layer)
    if isinstance(layer, nn.PReLU):
        return Description("prelu", {})
    if isinstance(layer, dropout._DropoutNd):
        by_channel = isinstance(layer, (nn.Dropout1d, nn.Dropout2d, nn.Dropout3d))
        return Description("dropout", {"rate": layer.p, "whole_channels": by_channel})
    if isinstance(layer, (nn.Softmax, nn.LogSoftmax)):
        return Description("softmax", {"log": isinstance(layer, nn.LogSoftmax)})
    if isinstance(layer, nn.Upsample):
        return Description(
            "resize", {"mode": layer.mode, "align_corners": bool(layer.align_corners)}
        )
    if isinstance(layer, loss._Loss):
        return Description("loss", _taken(layer, "ignore_index"))
    for kind, function in _ACTIVATIONS.items():
        if isinstance(layer, kind):
            more = _taken(layer, "negative_slope", "alpha", "approximate")
            return Description("activation", {"function": function, **more})
    return _normalisation(layer) or _pooling(layer) or Description("other", {})


def _convolution(layer: conv._ConvNd) -> Description:
    settings: dict[str, Any] = {"inputs": layer.in_channels, "outputs": layer.out_channels}
    settings |= _taken(layer, "kernel_size", "stride", "padding", "dilation", "groups")
    settings |= {"padding_mode": layer.padding_mode, "bias": layer.bias is not None}
    if isinstance(layer.padding, str):
        spans = [d * (k - 1) for d, k in zip(layer.dilation, layer.kernel_size, strict=True)]
        if layer.padding == "valid" or not any(span % 2 for span in spans):
            settings["padding"] = tuple(span // 2 * (layer.padding == "same") for span in spans)
    if layer.transposed:
        return Description("conv_transpose", settings | {"output_padding": layer.output_padding})
    return Description("conv", settings)


def _recurrent(layer: nn.RNNBase | nn.RNNCellBase) -> Description:
    kind = "lstm" if isinstance(layer, (nn.LSTM, nn.LSTMCell)) else "rnn"
    kind = "gru" if isinstance(layer, (nn.GRU, nn.GRUCell)) else kind
    settings: dict[str, Any] = {"inputs": layer.input_size, "outputs": layer.hidden_size}
    settings |= _taken(layer, "num_layers", "bidirectional", "batch_first", "dropout")
    return Description(kind, settings | ({"function": layer.nonlinearity} if kind == "rnn" else {}))


def _normalisation(layer: nn.Module) -> Description | None:
    if isinstance(layer, instancenorm._InstanceNorm):
        return Description("instance_norm", {"inputs": layer.num_features, "epsilon": layer.eps})
    if isinstance(layer, batchnorm._NormBase):
        settings = {"inputs": layer.num_features, "epsilon": layer.eps, "momentum": layer.momentum}
        return Description("batch_norm", settings | {"biased_variance": False})
    if isinstance(layer, nn.LayerNorm):
        return Description(
            "layer_norm", {"inputs": layer.normalized_shape[-1], "epsilon": layer.eps}
        )
    if isinstance(layer, nn.GroupNorm):
        settings = {"inputs": layer.num_channels, "epsilon": layer.eps, "groups": layer.num_groups}
        return Description("group_norm", settings)
    return None


def _pooling(layer: nn.Module) -> Description | None:
    names = [
        kind.__name__ for kind in type(layer).__mro__ if kind.__module__ == nn.MaxPool2d.__module__
    ]
    if not names or not names[0].startswith(("MaxPool", "AvgPool", "Adaptive")):
        return None
    settings: dict[str, Any] = {"function": "max" if "Max" in names[0] else "average"}
    for name, value in _taken(layer, "kernel_size", "stride", "padding").items():
        settings[name] = (value,) * int(names[0][-2]) if isinstance(value, int) else tuple(value)
    return Description("pool", settings | _taken(layer, "ceil_mode", "count_include_pad"))
