"""DTensors: a rank's part of one, and one made from such a part."""

import math
import sys
from typing import Any

import torch

from neutral_train.errors import UsageError


def is_dtensor(value: object) -> bool:
    module = sys.modules.get("torch.distributed.tensor")  # Slow to import.
    return module is not None and isinstance(value, module.DTensor)


def is_split(tensor: Any) -> bool:
    """Whether other ranks hold other parts of it."""
    return is_dtensor(tensor) and num_copies(tensor) < tensor.device_mesh.size()


def local(array: Any) -> Any:
    return array._local_tensor if is_dtensor(array) else array


def region_of(tensor: Any) -> tuple[slice, ...]:
    """Parts are as `torch.chunk` cuts them, so the last ones may be short or empty."""
    region, mesh = [slice(0, length) for length in tensor.shape], tensor.device_mesh
    for number, placement in enumerate(tensor.placements):
        if type(placement).__name__ == "Shard":
            whole, index = region[placement.dim], mesh.get_local_rank(number)
            length = -((whole.start - whole.stop) // mesh.size(number))
            ends = (min(whole.start + n * length, whole.stop) for n in (index, index + 1))
            region[placement.dim] = slice(*ends)
        elif not placement.is_replicate():
            raise UsageError(f"A DTensor that is placed as {placement} is not supported.")
    return tuple(region)


def num_copies(tensor: Any) -> int:
    """How many ranks hold each part."""
    sizes = zip(tensor.placements, tensor.device_mesh.shape, strict=True)
    return math.prod(size for placement, size in sizes if placement.is_replicate())


def sharded_like(like: Any, part: torch.Tensor) -> torch.Tensor:
    tensor: torch.Tensor = sys.modules["torch.distributed.tensor"].DTensor.from_local(
        part.to(like.device),
        like.device_mesh,
        like.placements,
        shape=like.shape,
        stride=like.stride(),
    )
    return tensor
