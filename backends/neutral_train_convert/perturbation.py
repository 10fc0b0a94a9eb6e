"""Other weights to check with. Fresh ones hide mistakes: norms start alike, and much is zero."""

import torch
from torch import nn

from neutral_train_convert.building import ConvertedModel
from neutral_train_convert.helpers.checking import Tensors


def perturbed_weights(
    converted: ConvertedModel, random: torch.Generator
) -> dict[str, torch.Tensor]:
    """Only what is small or all zero changes, so that a recording can hold it."""
    state, changed = converted.model.state_dict(), {}
    for weight, (place, *_) in converted.source.places.items():
        values = state[place]
        if weight in converted.export.constants or not values.is_floating_point():
            continue
        is_vector = sum(side > 1 for side in values.shape) <= 1
        if is_vector or not values.any():
            noise = torch.randn(values.shape, generator=random)
            if place.endswith("var"):
                changed[place] = values * (0.3 * noise).exp()
            else:
                scale = 0.2 if is_vector else 0.5 / values[0].numel() ** 0.5
                changed[place] = values + noise * scale
    return changed


def batch_norms(model: nn.Module) -> dict[str, nn.modules.batchnorm._BatchNorm]:
    named = model.named_modules()
    return {path: each for path, each in named if isinstance(each, nn.modules.batchnorm._BatchNorm)}


def statistics_of(model: nn.Module) -> Tensors:
    """The variances are padded, as one from a few values may be nearly zero."""
    statistics = {}
    for path, layer in batch_norms(model).items():
        assert layer.running_mean is not None and layer.running_var is not None
        variance = layer.running_var + 0.1 * layer.running_var.mean()
        statistics[f"{path}.running_mean"] = layer.running_mean.float()
        statistics[f"{path}.running_var"] = variance.float()
    return statistics
