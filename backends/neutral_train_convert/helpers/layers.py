"""Layers for what PyTorch's own do differently."""

import torch
from torch import nn
from torch.nn import functional as F


class BatchNorm(nn.BatchNorm1d):
    """BatchNorm for an input of any rank."""

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return super().forward(x.reshape(*x.shape[:2], -1)).view_as(x)


class FrozenBatchNorm(nn.BatchNorm1d):
    """Uses its stored statistics in training too. The input may have any rank."""

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        statistics = self.running_mean, self.running_var
        return F.batch_norm(x, *statistics, self.weight, self.bias, eps=self.eps)


class FrozenBatchNorm2d(nn.BatchNorm2d):
    """Uses its stored statistics in training too."""

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        statistics = self.running_mean, self.running_var
        return F.batch_norm(x, *statistics, self.weight, self.bias, eps=self.eps)


class GroupNorm(nn.Module):
    """Has a scale and a shift for each group. PyTorch's has them for each channel."""

    def __init__(self, num_groups: int, eps: float = 1e-5) -> None:
        super().__init__()
        self.num_groups, self.eps = num_groups, eps
        self.weight = nn.Parameter(torch.ones(num_groups))
        self.bias = nn.Parameter(torch.zeros(num_groups))

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        size = x.shape[1] // self.num_groups
        weight, bias = (p.repeat_interleave(size) for p in (self.weight, self.bias))
        return F.group_norm(x, self.num_groups, weight, bias, self.eps)


class Dropout(nn.Dropout):
    """Drops whole slices along `shared_axes`, and with `always` in evaluation too."""

    def __init__(
        self, p: float, shared_axes: tuple[int, ...] = (), always: bool = False
    ) -> None:
        super().__init__(p)
        self.shared_axes, self.always = shared_axes, always

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        shape = list(x.shape)
        for axis in self.shared_axes:
            shape[axis] = 1
        return x * F.dropout(x.new_ones(shape), self.p, self.training or self.always)


class Pool(nn.Module):
    """Max, avg or sum pooling that keeps a window which starts in the padding."""

    def __init__(
        self,
        kind: str,
        kernel_size: tuple[int, ...],
        stride: tuple[int, ...],
        padding: tuple[int, ...],
        ceil_mode: bool = False,
        count_include_pad: bool = True,
    ) -> None:
        super().__init__()
        self.kind, self.kernel_size = kind, kernel_size
        self.stride, self.padding = stride, padding
        self.ceil_mode, self.count_include_pad = ceil_mode, count_include_pad

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        if self.kind == "max":
            lowest = torch.finfo(x.dtype).min
            pool = getattr(F, f"max_pool{len(self.stride)}d")
            padded = self._padded(x, lowest, lowest)
            return torch.as_tensor(pool(padded, self.kernel_size, self.stride))
        total = self._sums(self._padded(x, 0, 0))
        if self.kind == "sum":
            return total
        ones = torch.ones_like(x[:1, :1])
        return total / self._sums(self._padded(ones, self.count_include_pad, 0))

    def _padded(self, x: torch.Tensor, value: float, beyond: float) -> torch.Tensor:
        """Pad with `value`, and with `beyond` where the last window reaches further."""
        x = F.pad(x, [p for p in self.padding[::-1] for _ in range(2)], value=value)
        axes = zip(x.shape[2:], self.kernel_size, self.stride, strict=True)
        extras = [
            (kernel - size) % step * self.ceil_mode for size, kernel, step in axes
        ]
        return F.pad(x, [n for extra in extras[::-1] for n in (0, extra)], value=beyond)

    def _sums(self, x: torch.Tensor) -> torch.Tensor:
        for axis, step in enumerate(self.stride):
            x = x.unfold(2 + axis, self.kernel_size[axis], step).sum(-1)
        return x
