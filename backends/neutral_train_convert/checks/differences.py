"""Measures how far two results are apart."""

import math
from collections.abc import Mapping
from typing import TypeVar

import torch

from neutral_train.errors import ConversionError

_Name = TypeVar("_Name")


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
    gap, largest = _largest(ours - theirs), _largest(theirs)
    if math.isfinite(gap) and largest < 1e3:
        return gap / max(largest, least)
    differs = (ours != theirs) & ~(ours.isnan() & theirs.isnan())
    gap = float(torch.where(differs, ours - theirs, 0).abs().max())
    if not math.isfinite(gap):
        return math.inf
    # A mask's -1e9 on both sides must not make all else look small.
    size = torch.where(differs, theirs.abs(), theirs.abs().clamp(max=1e3)).nan_to_num(0)
    return gap / max(float(size.max()), least)


def gradient_errors(
    pairs: Mapping[_Name, tuple[torch.Tensor, torch.Tensor]], share: float, least: float = 0
) -> dict[_Name, float]:
    """A gradient that cancels out, as a bias's before a BatchNorm, is all rounding.

    So none counts as smaller than `share` of the largest one, or of `least`.
    """
    if all(torch.equal(*pair) for pair in pairs.values()):
        return dict.fromkeys(pairs, 0.0)
    finite, sizes = dict(pairs), [least]
    for name, (ours, theirs) in pairs.items():
        if not math.isfinite(size := _largest(theirs)):  # There is no gradient to agree with there.
            finite[name] = ours.where(theirs.isfinite(), 0), theirs.nan_to_num(0, 0, 0)
            size = _largest(finite[name][1])
        sizes.append(size)
    floor = share * max(sizes) + 1e-30
    return {name: relative_error(*pair, floor) for name, pair in finite.items()}


def _largest(tensor: torch.Tensor) -> float:
    return float(torch.stack(tensor.aminmax()).abs().max()) if tensor.numel() else 0.0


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
