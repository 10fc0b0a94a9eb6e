"""Checks the model against what MXNet computed from the same inputs and weights."""

import copy
import math
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import nn

Tensors = Mapping[str, torch.Tensor]


def sample(tensor: torch.Tensor) -> torch.Tensor:
    """Of each gradient, the recording keeps at most 256 evenly spread values."""
    return tensor.reshape(-1)[:: tensor.numel() // 256 | 1][:256]


def direction(count: int, number: int) -> torch.Tensor:
    """A fixed pattern of changes, along which slopes are measured."""
    return torch.cos(torch.arange(count, dtype=torch.float64) * (1.7 + number) + count)


def pattern(drawn: torch.Tensor) -> torch.Tensor:
    """What MXNet took in place of random values."""
    return ((torch.arange(drawn.numel()) * 633 % 1024 + 0.5) / 1024).view_as(drawn)


def under(prefix: str, tensors: Tensors) -> dict[str, torch.Tensor]:
    named = tensors.items()
    return {
        name.removeprefix(prefix): t for name, t in named if name.startswith(prefix)
    }


def flattened(output: Any) -> Iterator[torch.Tensor]:
    if isinstance(output, torch.Tensor):
        yield output
    elif output is not None:
        for each in output:
            yield from flattened(each)


def prepared(
    model: nn.Module, recording: Tensors, case: Mapping[str, Any]
) -> nn.Module:
    """Return a copy in the case's type and mode, with its weights and no chance."""
    float_type = getattr(torch, case["float_type"])
    model = copy.deepcopy(model).to("cpu", float_type)
    model.load_state_dict(under(f"{case['weights']}/", recording), strict=False)
    for layer in model.modules():
        if isinstance(layer, nn.Dropout):
            layer.p = 0.0
        elif isinstance(layer, nn.RNNBase):
            layer.dropout = 0.0
        elif type(layer).__name__ == "RandomDraw":
            layer.register_forward_hook(lambda _, __, y: pattern(y).to(float_type))
    return model.train(case["training"])


class Float32Coordinates(torch.overrides.TorchFunctionMode):
    """Bilinear resizing finds its places in float32, as MXNet's does in any type.

    A deep net would magnify that rounding until it hid every other difference.
    """

    def __torch_function__(
        self, func: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if func is not nn.functional.interpolate or kwargs["mode"] != "bilinear":
            return func(*args, **kwargs)
        if kwargs["size"] is None:  # A scale factor places the points in another way.
            return func(*args, **kwargs)
        x = args[0]
        size, shares = func(x[:1, :1].detach(), **kwargs).shape[2:], []
        for old, new in zip(x.shape[2:], size, strict=True):
            along = kwargs | {"size": (new, 1)}
            share = func(torch.eye(old)[None, :, :, None], **along)[0, :, :, 0].to(x)
            first = (share > 0).int().argmax(0, keepdim=True)
            shares.append(share.scatter_add(0, first, 1 - share.sum(0, keepdim=True)))
        return shares[0].T @ x @ shares[1]


def results(
    model: nn.Module, recording: Tensors, case: Mapping[str, Any]
) -> dict[str, torch.Tensor]:
    """Run a prepared model, and name its results as the recording does."""
    float_type, given = getattr(torch, case["float_type"]), under("input/", recording)
    inputs = [given[str(n)].clone() for n in range(len(given))]
    inputs = [x.to(float_type) if x.is_floating_point() else x for x in inputs]
    weighting = under(f"{case['name']}/weighting/", recording)
    leaves = {f"input {n}": x for n, x in enumerate(inputs) if x.is_floating_point()}
    with torch.set_grad_enabled(bool(weighting)), Float32Coordinates():
        for leaf in leaves.values():
            leaf.requires_grad_(bool(weighting))
        outputs = list(flattened(model(*inputs)))
        pairs = [(outputs[int(n)], weights) for n, weights in weighting.items()]
        if terms := [(y * w).sum() for y, w in pairs if y.requires_grad]:
            torch.autograd.backward(terms)
    found = {f"output/{n}": output.detach() for n, output in enumerate(outputs)}
    for name, leaf in (leaves | dict(model.named_parameters())).items():
        if weighting and leaf.requires_grad:
            gradient = torch.zeros_like(leaf) if leaf.grad is None else leaf.grad
            found[f"gradient/{name}"] = sample(gradient).double()
    return found


def errors(found: Tensors, expected: Tensors) -> dict[str, float]:
    """Outputs by their largest difference, gradients by its norm. Both are relative."""
    measured = {}
    norms = [float(t.norm()) for t in under("gradient/", found).values()]
    for name, theirs in expected.items():
        kind, _, key = name.partition("/")
        if kind == "slope":
            gradients = under("gradient/", found).values()
            slope = sum(float(g @ direction(len(g), int(key))) for g in gradients)
            measured[name] = abs(slope - float(theirs)) / (math.hypot(*norms) or 1)
        elif kind == "weighting":
            continue
        elif name not in found or found[name].shape != theirs.shape:
            measured[name] = math.inf
        elif theirs.numel():
            ours, theirs = found[name].double(), theirs.double()
            is_same = (ours == theirs) | (ours.isnan() & theirs.isnan())
            gap = torch.where(is_same, 0, ours - theirs).abs()
            size = theirs.nan_to_num(0, 0, 0).abs()
            if kind == "output":
                measured[name] = float(gap.max() / size.max().clamp(min=1e-30))
            else:  # A bias before a BatchNorm has no gradient but rounding errors.
                least = 1e-4 * max(norms) + 1e-30
                measured[name] = float(gap.norm() / size.norm().clamp(min=least))
    return {name: math.inf if math.isnan(e) else e for name, e in measured.items()}


def beyond_limits(measured: Mapping[str, float], case: Mapping[str, Any]) -> list[str]:
    return [
        f"{name} is off by {error:.1e}"
        for name, error in measured.items()
        if error > case["limits"][name.partition("/")[0]]
    ]
