"""Checks that an edited model still computes what it did when it was converted.

The recording holds PyTorch's numbers, from the code that was verified against MXNet.
"""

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
    """Return a copy in the case's type and mode, with its weights and no dropout."""
    float_type = getattr(torch, case["float_type"])
    model = copy.deepcopy(model).to("cpu", float_type)
    model.load_state_dict(under(f"{case['weights']}/", recording), strict=False)
    for layer in model.modules():
        if isinstance(layer, nn.Dropout):
            layer.p = 0.0
        elif isinstance(layer, nn.RNNBase):
            layer.dropout = 0.0
    return model.train(case["training"])


class Repeatable(torch.overrides.TorchFunctionMode):
    """Every random draw starts from one seed, so their order does not matter.

    In float64, what asks for float32 gets float64.
    """

    def __init__(self, float_type: torch.dtype) -> None:
        super().__init__()
        self.float_type, self.draws = float_type, 0

    def __torch_function__(
        self, func: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        def widened(value: Any) -> Any:
            return self.float_type if value is torch.float32 else value

        if func is torch.Tensor.float:
            return args[0].to(self.float_type)
        kwargs = {name: widened(value) for name, value in (kwargs or {}).items()}
        before = torch.default_generator.manual_seed(0).get_state()
        result = func(*map(widened, args), **kwargs)
        self.draws += not torch.equal(before, torch.get_rng_state())
        return result


def results(
    model: nn.Module, recording: Tensors, case: Mapping[str, Any]
) -> dict[str, torch.Tensor]:
    """Run a prepared model, and name its results as the recording does."""
    float_type, given = getattr(torch, case["float_type"]), under("input/", recording)
    inputs = [given[str(n)].clone() for n in range(len(given))]
    inputs = [x.to(float_type) if x.is_floating_point() else x for x in inputs]
    weighting = under(f"{case['name']}/weighting/", recording)
    leaves = {f"input {n}": x for n, x in enumerate(inputs) if x.is_floating_point()}
    with torch.set_grad_enabled(bool(weighting)), torch.random.fork_rng(devices=[]):
        for leaf in leaves.values():
            leaf.requires_grad_(bool(weighting))
        with Repeatable(float_type):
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
    gradients = under("gradient/", expected).values()
    norms = [float(t.nan_to_num(0, 0, 0).norm()) for t in gradients]
    for name, theirs in expected.items():
        kind = name.partition("/")[0]
        if kind == "weighting":
            continue
        if name not in found or found[name].shape != theirs.shape:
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
