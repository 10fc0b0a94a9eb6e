"""The layer around a deformable convolution."""

import torch
from torch import nn

from neutral_train_torch.deformable import deform_conv2d


class DeformConv2d(nn.Module):
    """A convolution that is told where to look."""

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: tuple[int, int],
        stride: tuple[int, int] = (1, 1),
        padding: tuple[int, int] = (0, 0),
        dilation: tuple[int, int] = (1, 1),
        groups: int = 1,
        bias: bool = True,
        repeats_edge: bool = False,
    ) -> None:
        super().__init__()
        plain = nn.Conv2d(
            in_channels, out_channels, kernel_size, groups=groups, bias=bias
        )
        self.weight, self.bias = plain.weight, plain.bias
        self.settings = (stride, padding, dilation, repeats_edge)

    def forward(
        self, x: torch.Tensor, offset: torch.Tensor, mask: torch.Tensor | None = None
    ) -> torch.Tensor:
        return deform_conv2d(x, offset, mask, self.weight, self.bias, *self.settings)
