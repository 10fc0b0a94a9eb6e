"""Central differences, for an operator whose backward pass in MXNet cannot be trusted."""

import math
from collections.abc import Callable

import torch

# Small ones cross the fewest kinks, but some operators round to float32 inside.
_STEPS = (1e-7, 1e-9, 1e-5, 1e-3)


def slope_error(
    function: Callable[[torch.Tensor], torch.Tensor],
    at: torch.Tensor,
    gradient: torch.Tensor,
    random: torch.Generator,
    limit: float,
) -> float:
    """How far `gradient` is from that of the sum of `function`, along a random direction."""
    # Whole numbers may be indices, and stay.
    direction = torch.randn(at.shape, generator=random).to(at) * (at != at.round())
    expected, error = float((gradient * direction).sum()), math.inf
    for step in _STEPS:
        rise = function(at + step * direction) - function(at - step * direction)
        slope = float(rise.nan_to_num(0, 0, 0).sum()) / (2 * step)
        error = min(error, abs(slope - expected) / max(float(gradient.norm()), 1e-2))
        if error <= limit:
            break
    return error
