"""Measures how far two results are apart."""

import math

import torch

from neutral_train.errors import ConversionError


class Mismatch(ConversionError):
    _exit_status = 1


class InputNeeded(ConversionError):
    """The check cannot make up an input that tells anything."""


def relative_error(ours: torch.Tensor, theirs: torch.Tensor, least: float = 1e-30) -> float:
    """The largest difference, as a share of the largest value or else of `least`."""
    if ours.shape != theirs.shape:
        return math.inf
    if torch.equal(ours := ours.detach(), theirs := theirs.detach()):
        return 0.0
    if not (ours.dtype == theirs.dtype and ours.is_floating_point()):
        ours, theirs = ours.double(), theirs.double()
    gap, size = float((ours - theirs).abs().max()), theirs.abs()
    if math.isfinite(gap) and (largest := float(size.max())) < 1e3:
        return gap / max(largest, least)
    differs = (ours != theirs) & ~(ours.isnan() & theirs.isnan())
    gap = float(torch.where(differs, ours - theirs, 0).abs().max())
    if not math.isfinite(gap):
        return math.inf
    # A mask's -1e9 on both sides must not make all else look small.
    size = torch.where(differs, size, size.clamp(max=1e3)).nan_to_num(0)
    return gap / max(float(size.max()), least)


def largest(tensor: torch.Tensor) -> float:
    return float(tensor.detach().nan_to_num(0, 0, 0).abs().max()) if tensor.numel() else 0.0


def kind_of(tensor: torch.Tensor) -> str:
    if tensor.dtype == torch.bool:
        return "truth values"
    return "floats" if tensor.is_floating_point() else "integers"


def distribution_gap(ours: torch.Tensor, theirs: torch.Tensor) -> float:
    """Compare two sets of draws, stacked on the first axis. Above 1, they are not alike.

    Each draw is summed up by its moments and by how neighbours along each axis go together. The
    limit is 6.5 standard errors, so that chance almost never refuses a model.
    """
    both = torch.cat([ours, theirs]).double().nan_to_num(0, 0, 0)
    centre = both.mean(0)
    z = (both - centre) / (both.std(0) + 1e-4 * centre.abs() + 1e-30)
    signed = z * centre.sign()
    features = [z, signed, z.abs(), z**2, z**3, signed**3, (both == 0).double()]
    features += [z.diff(dim=axis).abs() for axis in range(1, z.ndim) if z.shape[axis] > 1]
    first, second = torch.stack([f.reshape(len(z), -1).mean(1) for f in features], 1).chunk(2)
    spread = ((first.var(0) + second.var(0)) / len(first)).sqrt()
    return float(((first.mean(0) - second.mean(0)).abs() / (6.5 * spread + 2e-3)).max())
