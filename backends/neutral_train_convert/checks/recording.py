"""Records what a verified model computes, for the test that guards it while it is edited."""

from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import nn

from neutral_train_convert.checks.wiring_check import weighting
from neutral_train_convert.helpers import checking

if TYPE_CHECKING:
    from neutral_train_convert.checks.verification import Verification

_CASES = (("eval", "own"), ("eval", "changed"), ("train", "changed"))
# Float64 keeps an edit that only reorders the arithmetic, or another machine, within the limits.
_LIMITS = {
    "float64": {"output": 1e-6, "gradient": 1e-5},
    "float32": {"output": 1e-4, "gradient": 1e-2},
}


class Recording(NamedTuple):
    tensors: dict[str, torch.Tensor]
    cases: list[dict[str, Any]]


def record(model: nn.Module, verification: "Verification") -> Recording:
    try:
        return _record(model, verification, "float64")
    except RuntimeError:  # A rule's code may mix in float32 tensors of its own.
        return _record(model, verification, "float32")


def _record(model: nn.Module, verification: "Verification", float_type: str) -> Recording:
    tensors = {f"input/{n}": x for n, x in enumerate(verification.example)}
    tensors |= {f"changed/{place}": values for place, values in verification.changed.items()}
    cases, random = [], torch.Generator().manual_seed(0)
    for mode, weights in _CASES:
        name = f"{mode}, {weights} weights"
        case = {"name": name, "training": mode == "train", "weights": weights}
        case |= {"float_type": float_type, "limits": _LIMITS[float_type]}
        if mode == "train":
            for n, y in enumerate(verification.training_outputs):
                if y.is_floating_point():
                    tensors[f"{name}/weighting/{n}"] = weighting(y, random)
        found = checking.results(checking.prepared(model, tensors, case), tensors, case)
        tensors |= {f"{name}/{key}": tensor for key, tensor in found.items()}
        cases.append(case)
    return Recording(tensors, cases)
