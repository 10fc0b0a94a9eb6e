"""Pooling over regions of interest: rows of image number, x1, y1, x2 and y2.

No gradient passes to the regions.
"""

import torch
from torch.nn import functional as F


def roi_align(
    x: torch.Tensor,
    rois: torch.Tensor,
    size: tuple[int, int],
    scale: float,
    samples: int = -1,
    aligned: bool = False,
    position_sensitive: bool = False,
) -> torch.Tensor:
    """Average bilinear samples in each bin. A negative image number gives zeros.

    With no number of `samples` along a bin's side, there is about one for each pixel.
    """
    images, (height, width) = rois[:, 0].long(), x.shape[2:]
    x1, y1, x2, y2 = (rois.detach()[:, 1:] * scale - 0.5 * aligned).unbind(1)

    def taps(
        start: torch.Tensor, end: torch.Tensor, bins: int, length: int
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """Along one axis: the pixels that each bin reads, and their weights."""
        side = (end - start).clamp(min=0 if aligned else 1)[:, None, None] / bins
        count = torch.full_like(side, samples) if samples > 0 else side.ceil()
        most = samples if samples > 0 else count.max().clamp(min=1).long().item()
        torch._check(most >= 1)
        steps = torch.arange(most, device=x.device)
        starts = start[:, None, None] + side * torch.arange(bins).to(x)[:, None]
        places = starts + (steps + 0.5) * side / count.clamp(min=1)
        is_read = (steps < count) & (places >= -1) & (places <= length)
        places = places.where(is_read, 0).clamp(0, length - 1)
        pixels = torch.cat([places.long(), places.ceil().long()], dim=2)
        shares = is_read / count.clamp(min=1)
        return pixels, torch.cat(
            [(1 - places.frac()) * shares, places.frac() * shares], 2
        )

    rows, row_weights = taps(y1, y2, size[0], height)
    columns, column_weights = taps(x1, x2, size[1], width)
    rows = rows + images.clamp(min=0)[:, None, None] * height
    row_weights = row_weights * (images >= 0)[:, None, None]
    # The axes are the region, the bin's row and column, and the pixel's.
    pixels = rows[:, :, None, :, None] * width + columns[:, None, :, None, :]
    weights = row_weights[:, :, None, :, None] * column_weights[:, None, :, None, :]
    table, bins = x.permute(0, 2, 3, 1).flatten(0, 2), size[0] * size[1]
    if position_sensitive:  # Each bin has channels of its own.
        table = table.unflatten(1, (-1, bins)).transpose(1, 2).flatten(0, 1)
        pixels = pixels * bins + torch.arange(bins, device=x.device).view(*size, 1, 1)
    pixels, weights = (each.flatten(3).flatten(0, 2) for each in (pixels, weights))
    # A weighted sum of rows, which never holds the samples themselves in memory.
    starts = torch.arange(pixels.shape[0], device=x.device) * pixels.shape[1]
    pooled: torch.Tensor = F.embedding_bag(
        pixels.flatten(),
        table.contiguous(),
        starts,
        mode="sum",
        per_sample_weights=weights.flatten(),
    )
    return torch.unflatten(pooled, 0, (-1, *size)).permute(0, 3, 1, 2).contiguous()


def round_half_away(x: torch.Tensor) -> torch.Tensor:
    return x.trunc() + (2 * x.frac()).trunc()


def roi_pool(
    x: torch.Tensor, rois: torch.Tensor, size: tuple[int, int], scale: float
) -> torch.Tensor:
    """Take the largest value in each bin. An empty one gives zero."""
    images = rois[:, 0].long()[:, None, None]
    x1, y1, x2, y2 = round_half_away(rois.detach()[:, 1:, None] * scale).unbind(1)
    # Ranks in place of values let the first of equal values take the whole gradient.
    order = x.flatten(2).argsort(dim=2, descending=True, stable=True)
    best = order.argsort(dim=2).int().view(x.shape).permute(0, 2, 3, 1)
    # best[i, j, image, y, x] is the best rank among 2**i by 2**j pixels from there.
    for axis in (-2, -3):
        levels = [best]
        while 2 ** len(levels) <= best.shape[axis]:
            shifted = levels[-1].roll(-(2 ** (len(levels) - 1)), axis)
            levels.append(levels[-1].minimum(shifted))
        best = torch.stack(levels)

    def spans(
        start: torch.Tensor, end: torch.Tensor, bins: int, length: int
    ) -> tuple[torch.Tensor, ...]:
        """Along one axis: cover each bin with two spans of 2**level pixels."""
        side = (end - start + 1).clamp(min=1) / torch.full_like(start, bins)
        edges = torch.arange(bins + 1, device=x.device) * side
        first = (edges[:, :-1].floor() + start).clamp(0, length).long()
        last = (edges[:, 1:].ceil() + start).clamp(0, length).long()
        level = ((last - first).clamp(min=1) + 0.5).log2().long()
        starts = torch.stack([first, last - 2**level]).clamp(0, length - 1)
        return level, starts, last > first

    i, ys, has_rows = (t.unsqueeze(-1) for t in spans(y1, y2, size[0], x.shape[2]))
    j, xs, has_columns = (t.unsqueeze(-2) for t in spans(x1, x2, size[1], x.shape[3]))
    image = images.clamp(0, x.shape[0] - 1)
    ranks = best[i, j, image, ys[:, None], xs].amin(dim=(0, 1)).permute(0, 3, 1, 2)
    channels = torch.arange(x.shape[1], device=x.device)[:, None, None]
    pooled = x.flatten(2).gather(2, order)[image[:, None], channels, ranks]
    return pooled.where((has_rows & has_columns & (image == images))[:, None], 0)


def ps_roi_pool(
    x: torch.Tensor, rois: torch.Tensor, size: int, scale: float, groups: int
) -> torch.Tensor:
    """R-FCN's pooling: average each bin, in the channels that belong to its place."""
    x1, y1, x2, y2 = round_half_away(rois.detach()[:, 1:, None]).unbind(1)

    def shares(start: torch.Tensor, end: torch.Tensor, length: int) -> torch.Tensor:
        """Along one axis: each pixel's weight in each bin."""
        start, end = start * scale, (end + 1) * scale
        side = (end - start).clamp(min=0.1) / torch.full_like(start, size)
        edges = (torch.arange(size + 1, device=x.device) * side + start).unsqueeze(2)
        pixels = torch.arange(length, device=x.device)
        inside = (pixels >= edges[:, :-1].floor()) & (pixels < edges[:, 1:].ceil())
        return inside.to(x) / inside.sum(2, keepdim=True).clamp(min=1)

    is_own = rois[:, :1].long() == torch.arange(x.shape[0], device=x.device)
    rows = shares(y1, y2, x.shape[2])[:, :, None] * is_own[:, None, :, None]
    columns = shares(x1, x2, x.shape[3])
    group = torch.arange(size, device=x.device) * groups // size
    x = x.unflatten(1, (-1, groups, groups))[:, :, group[:, None], group]
    strips = torch.einsum("rpbh,bcpqhw->rcpqw", rows, x)
    return torch.einsum("rcpqw,rqw->rcpq", strips, columns)
