"""Convolutions, dense layers, embeddings and matrix products."""

from collections.abc import Mapping
from typing import Any

from torch import nn

from neutral_train_convert.helpers.deformable import DeformConv2d
from neutral_train_convert.operator import Operator, Result, rule
from neutral_train_convert.program import Value
from neutral_train_convert.rules.common import (
    are_stored,
    at_least_1d,
    plus,
    short,
    stored_shape,
    window,
)
from neutral_train_torch.deformable import deform_conv2d


def _weights(op: Operator, first: int, no_bias: bool = False) -> dict[str, Value]:
    names = ("weight",) if op.flag("no_bias", no_bias) else ("weight", "bias")
    return dict(zip(names, op.inputs[first:], strict=True))


def _convolution_settings(op: Operator) -> tuple[tuple[int, ...], dict[str, Any]]:
    kernel, stride, pad = window(op)
    dilation = op.integers("dilate", (1,) * len(kernel))
    return kernel, {"stride": stride, "padding": pad, "dilation": dilation}


def _keywords(settings: Mapping[str, Any]) -> str:
    return ", ".join(f"{name}={value}" for name, value in settings.items())


@rule("Convolution", "Convolution_v1", "Deconvolution")
def convolution(op: Operator) -> Result:
    is_transposed = op.kind == "Deconvolution"
    kernel, sides = _convolution_settings(op)
    if is_transposed:
        sides["output_padding"] = op.integers("adj", (0,))
        if any(op.integers("target_shape", ())):
            raise op.refusal("target_shape")
    settings = {name: short(value) for name, value in sides.items()}
    groups = settings["groups"] = op.integer("num_group", 1)
    weights, filters, axes = _weights(op, 1, is_transposed), op.integer("num_filter"), len(kernel)
    if not are_stored(weights):
        function = f"F.conv{'_transpose' * is_transposed}{axes}d"
        arrays = ", ".join(map(str, op.inputs))
        return op.result(f"{function}({arrays}, {_keywords(settings)})", axes + 2)
    shape = stored_shape(weights["weight"])
    kind = getattr(nn, f"Conv{'Transpose' * is_transposed}{axes}d")
    channels = shape[0] if is_transposed else shape[1] * groups
    layer = op.layer(
        kind, channels, filters, short(kernel), **settings, bias="bias" in weights, weights=weights
    )
    return op.result(f"{layer}({op.x})", axes + 2)


@rule("_contrib_DeformableConvolution", "_contrib_ModulatedDeformableConvolution")
def deformable_convolution(op: Operator) -> Result:
    op.ignore("num_deformable_group", "im2col_step")  # The offsets' shape says the first.
    count = 3 if "Modulated" in op.kind else 2
    kernel, settings = _convolution_settings(op)
    if len(kernel) != 2:
        raise op.refusal("kernel")
    weights, groups = _weights(op, count), op.integer("num_group", 1)
    op.helper(deform_conv2d)
    layer = op.layer(
        DeformConv2d,
        stored_shape(weights["weight"])[1] * groups,
        op.integer("num_filter"),
        kernel,
        **settings,
        groups=groups,
        bias="bias" in weights,
        repeats_edge=count == 2,
        weights=weights,
    )
    return op.result(f"{layer}({', '.join(map(str, op.inputs[:count]))})", 4)


@rule("FullyConnected")
def dense(op: Operator) -> Result:
    weights, width, flattens = _weights(op, 1), op.integer("num_hidden"), op.flag("flatten", True)
    x = str(op.x)
    if flattens and op.x.rank != 2:
        x = f"{x}.flatten(1)" if op.x.rank and op.x.rank > 2 else f"{x}.reshape({x}.shape[0], -1)"
    rank = 2 if flattens else op.x.rank
    if not are_stored(weights):
        return op.result(f"F.linear({x}, {', '.join(map(str, weights.values()))})", rank)
    features = stored_shape(weights["weight"])[1]
    layer = op.layer(nn.Linear, features, width, bias="bias" in weights, weights=weights)
    return op.result(f"{layer}({x})", rank)


@rule("Embedding", "_contrib_SparseEmbedding")
def embedding(op: Operator) -> Result:
    op.ignore("sparse_grad", "deterministic", "dtype")
    count, width, weight = op.integer("input_dim"), op.integer("output_dim"), op.inputs[1]
    indices, rank = f"{op.x}.long().clamp(0, {count - 1})", plus(op.x.rank, 1)
    if weight.shape is None:
        return op.result(f"F.embedding({indices}, {weight})", rank, False)
    layer = op.layer(nn.Embedding, count, width, weights={"weight": weight})
    return op.result(f"{layer}({indices})", rank, False)


@rule("dot")
def product(op: Operator) -> Result:
    """Transposing moves the first axis of a to its end, or the last axis of b to its start."""
    (a, b), axes = op.inputs, ([0 if op.flag("transpose_a") else -1], [-op.flag("transpose_b")])
    if a.rank == b.rank == 2:
        return f"{a}{'.T' * (axes[0] == [0])} @ {b}{'.T' * (axes[1] == [-1])}"
    rank = None if b.rank is None else plus(a.rank, b.rank - 2)
    return at_least_1d(op, f"torch.tensordot({a}, {b}, {axes})", rank)
