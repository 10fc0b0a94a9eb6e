"""Random draws that take more than one call."""

import torch


def draw_gamma(alpha: torch.Tensor) -> torch.Tensor:
    """Draw from gamma distributions of the scale 1."""
    rate = torch.ones_like(alpha)
    return torch.distributions.Gamma(alpha, rate, validate_args=False).sample()


def draw_overdispersed(mean: torch.Tensor, alpha: torch.Tensor | float) -> torch.Tensor:
    """Draw counts whose variance is mean + alpha * mean ** 2."""
    alpha = (torch.zeros_like(mean) + alpha).clamp(min=1e-8)  # At 0 they are Poisson's.
    return torch.poisson(draw_gamma(1 / alpha) * alpha * mean)


def draw_classes(probabilities: torch.Tensor, shape: tuple[int, ...]) -> torch.Tensor:
    """Draw `shape` classes for each row. The last class gets what a row lacks of 1."""
    bounds = probabilities.detach().cumsum(-1)
    rows = bounds.shape[:-1]
    chances = torch.rand(rows + shape, dtype=bounds.dtype, device=bounds.device)
    classes = torch.searchsorted(bounds, chances.reshape(*rows, -1), right=True)
    return torch.atleast_1d(classes.clamp(max=bounds.shape[-1] - 1).view_as(chances))
