"""Image operators whose edge cases PyTorch's own treat differently."""

import torch
from torch import nn
from torch.nn import functional as F


class InstanceNorm(nn.InstanceNorm2d):
    """For an input of any rank, and with as little as one value a channel."""

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        rows = x.reshape(*x.shape[:2], -1)
        rows = F.layer_norm(rows, rows.shape[2:], eps=self.eps)
        return (rows * self.weight[:, None] + self.bias[:, None]).view_as(x)


def resize(x: torch.Tensor, size: tuple[int, ...]) -> torch.Tensor:
    """Bilinear resizing. A side of one pixel takes the first, not the middle."""
    x = x[:, :, :1] if size[0] == 1 else x
    x = x[:, :, :, :1] if size[1] == 1 else x
    return F.interpolate(x, size, mode="bilinear", align_corners=False)


def flow_grid(flow: torch.Tensor) -> torch.Tensor:
    """From each pixel's x and y shift to where it looks, between -1 and 1."""
    ys, xs = (torch.arange(n, device=flow.device) for n in flow.shape[2:])
    places = flow + torch.stack(torch.meshgrid(xs, ys, indexing="xy"))
    return 2 * places / torch.stack([xs[-1], ys[-1]])[:, None, None] - 1
