"""Gives a converted module the run's own tensors, and Gluon's meaning where PyTorch's differs."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import nn
from torch.nn.modules.batchnorm import _BatchNorm

from neutral_train_convert.building import ConvertedModel
from neutral_train_convert.graph import Node, parse_graph
from neutral_train_torch.arrays import widen

_WIDE_LAYERS = ("Convolution", "Deconvolution", "FullyConnected")


class GluonBatchNorm(nn.BatchNorm1d):
    """Keeps the biased variance, and takes a single value for each channel.

    On a CPU, MXNet updates the statistics in the backward pass, so only where a gradient passes.
    """

    running_mean: torch.Tensor
    running_var: torch.Tensor

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        mean, variance, momentum = self.running_mean, self.running_var, self.momentum or 0.0
        scale, shift, count = self.weight, self.bias, x.numel() // x.shape[1]
        if not self.training:
            return nn.functional.batch_norm(x, mean, variance, scale, shift, eps=self.eps)
        learns = torch.is_grad_enabled() and any(t.requires_grad for t in (x, scale, shift))
        if count == 1:
            if learns:
                mean.lerp_(x.detach().flatten().to(mean), momentum)
                variance.mul_(1 - momentum)
            return ((x.flatten() - x.flatten()) * scale + shift).view_as(x)
        if not learns:
            return nn.functional.batch_norm(x, None, None, scale, shift, True, eps=self.eps)
        unbiased = variance * (count / (count - 1))
        y = nn.functional.batch_norm(x, mean, unbiased, scale, shift, True, momentum, self.eps)
        torch.mul(unbiased, (count - 1) / count, out=variance)
        return y


def follow_gluon(converted: ConvertedModel) -> None:
    for layer in converted.model.modules():
        # By name, as the generated code has its own copy of each helper class.
        if isinstance(layer, _BatchNorm) and not type(layer).__name__.startswith("Frozen"):
            layer.__class__ = GluonBatchNorm
    for path in _heads(converted):
        converted.model.get_submodule(path).register_forward_hook(_widened)


def unit_scales(converted: ConvertedModel) -> set[str]:
    """The scales that a BatchNorm with `fix_gamma` ignores. MXNet's training sets them to 1."""
    graph = parse_graph(converted.export.graphs["train"], converted.export.origin)
    norms = (node for node in graph.nodes if "BatchNorm" in node.op)
    fixed = (n for n in norms if n.attributes.get("fix_gamma", "True") in ("True", "1"))
    return {node.inputs[1][0].name for node in fixed}


def _widened(layer: nn.Module, inputs: Any, output: torch.Tensor) -> torch.Tensor:
    return widen(output)


def _heads(converted: ConvertedModel) -> set[str]:
    """The layers that no other follows. Under AMP, what comes after them needs float32.

    CenterNet clips its heatmap to 1 - 1e-4, which 16 bits would round to 1.
    """
    places, paths = converted.source.places, set[str]()
    for text in converted.export.graphs.values():
        followed: set[Node] = set()
        for node in reversed(parse_graph(text, converted.export.origin).nodes):
            if node.op in _WIDE_LAYERS and node not in followed:
                paths.update(places.get(node.inputs[1][0].name, ()))
            if node.op in _WIDE_LAYERS or node in followed:
                followed.update(source for source, _ in node.inputs)
    owners = {path.rpartition(".")[0] for path in paths}
    kinds = (nn.Linear, nn.modules.conv._ConvNd)
    return {path for path in owners if isinstance(converted.model.get_submodule(path), kinds)}


def tie(converted: ConvertedModel, tensors: Mapping[str, torch.Tensor]) -> None:
    """`tensors` has the graph's names."""
    for name, places in converted.source.places.items():
        for path, _, role in (place.rpartition(".") for place in places):
            layer: Any = converted.model.get_submodule(path)
            (layer._buffers if role in layer._buffers else layer._parameters)[role] = tensors[name]
