"""Deformable convolution in plain PyTorch.

The converter copies this function into users' files, so it is laid out for ruff's default width.
"""

import torch
from torch.nn import functional as F


def deform_conv2d(
    x: torch.Tensor,
    offset: torch.Tensor,
    mask: torch.Tensor | None,
    weight: torch.Tensor,
    bias: torch.Tensor | None = None,
    stride: tuple[int, int] = (1, 1),
    padding: tuple[int, int] = (0, 0),
    dilation: tuple[int, int] = (1, 1),
    repeats_edge: bool = False,
) -> torch.Tensor:
    """A convolution whose taps are moved by `offset` (y, x), and scaled by `mask`."""
    batch, channels, height, width = x.shape
    rows, columns = offset.shape[2:]
    taps = weight.shape[2] * weight.shape[3]
    offset = offset.to(torch.promote_types(offset.dtype, torch.float32))
    offset = offset.reshape(-1, *weight.shape[2:], 2, rows, columns)

    def places(axis: int, count: int) -> torch.Tensor:
        tap = torch.arange(weight.shape[2 + axis], device=x.device) * dilation[axis]
        starts = torch.arange(count, device=x.device) * stride[axis] - padding[axis]
        return tap[:, None] + starts

    ys = offset[:, :, :, 0] + places(0, rows)[:, None, :, None]
    xs = offset[:, :, :, 1] + places(1, columns)[None, :, None, :]
    if repeats_edge:  # The first version samples up to the edge, and nothing beyond it.
        mask = ((ys >= 0) & (ys < height) & (xs >= 0) & (xs < width)).to(ys.dtype)
        ys, xs = ys.clamp(max=height - 1), xs.clamp(max=width - 1)
    # With sides that are powers of two, whole positions survive the scaling exactly.
    tall, wide = (1 << (side - 1).bit_length() for side in (height, width))
    grid = torch.stack([(2 * xs + 1) / wide - 1, (2 * ys + 1) / tall - 1], dim=-1)
    planes = F.pad(x, (0, wide - width, 0, tall - height))
    planes = planes.reshape(len(grid), -1, tall, wide)
    grid = grid.reshape(len(grid), taps, -1, 2)
    samples = F.grid_sample(planes.to(grid.dtype), grid, align_corners=False)
    if mask is not None:
        samples = samples * mask.reshape(len(grid), 1, taps, -1)
    samples = samples.reshape(batch, channels * taps, rows, columns).to(x.dtype)
    kernel = weight.reshape(len(weight), -1, 1, 1)
    return F.conv2d(samples, kernel, bias, groups=channels // weight.shape[1])
