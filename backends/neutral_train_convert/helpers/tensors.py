"""Functions on axes. MXNet's order of channels is not that of `F.pixel_shuffle`."""

import torch


def depth_to_space(x: torch.Tensor, size: int) -> torch.Tensor:
    batch, _, height, width = x.shape
    x = x.reshape(batch, size, size, -1, height, width).permute(0, 3, 4, 1, 5, 2)
    return x.reshape(batch, -1, height * size, width * size)


def space_to_depth(x: torch.Tensor, size: int) -> torch.Tensor:
    rows, columns = x.shape[2] // size, x.shape[3] // size
    x = x.reshape(x.shape[0], -1, rows, size, columns, size).permute(0, 3, 5, 1, 2, 4)
    return x.reshape(x.shape[0], -1, rows, columns)


def other_axes(x: torch.Tensor, axes: tuple[int, ...]) -> list[int]:
    others = [n for n in range(x.ndim) if n not in axes and n - x.ndim not in axes]
    if not others:  # PyTorch would take an empty list for all of them.
        raise ValueError(f"An input of rank {x.ndim} has no axis beside {axes}.")
    return others


def product(
    x: torch.Tensor, axes: int | tuple[int, ...] | list[int], keepdim: bool = False
) -> torch.Tensor:
    """`torch.prod` takes one axis only."""
    axes = [axes] if isinstance(axes, int) else axes
    for axis in axes:
        x = x.prod(axis, keepdim=True)
    return x if keepdim else x.squeeze(tuple(axes))
