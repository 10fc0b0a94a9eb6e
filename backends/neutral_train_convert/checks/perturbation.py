"""Other weights to check with. Fresh ones hide mistakes: norms start alike, and much is zero."""

from collections.abc import Iterable, Mapping

import torch


def perturbed(
    weights: Mapping[str, torch.Tensor], variances: Iterable[str]
) -> dict[str, torch.Tensor]:
    """Only what is small or all zero changes, so that a recording can hold it."""
    random, changed, variances = torch.Generator().manual_seed(0), {}, set(variances)
    for name, values in weights.items():
        is_vector = sum(side > 1 for side in values.shape) <= 1
        if is_vector or not values.any():
            noise = torch.randn(values.shape, generator=random)
            if name in variances:
                changed[name] = values * (0.3 * noise).exp()
            else:
                scale = 0.2 if is_vector else 0.5 / values[0].numel() ** 0.5
                changed[name] = values + noise * scale
    return changed


def batch_statistic(
    before: torch.Tensor, after: torch.Tensor, momentum: float, is_variance: bool
) -> torch.Tensor:
    """Return what a running statistic was moved towards by one batch."""
    if not momentum or torch.equal(before, after) or not after.isfinite().all():
        return before
    batch = before + (after - before) / momentum
    # A variance from a few values may be nearly zero.
    return batch.abs() + 0.1 * batch.abs().mean() if is_variance else batch
