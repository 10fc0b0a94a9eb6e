"""Device names, spelt the same for every backend."""

import re

from neutral_train import _launch
from neutral_train._checks import BadArgument


def parse_device(device: object, num_gpus: int) -> tuple[bool, int | None]:
    """Return (is a GPU, its index) for "auto", "cpu" or "cuda:1". A rank defaults to its own."""
    if device == "auto":
        return num_gpus > 0, _own_gpu(num_gpus)
    match = re.fullmatch(r"(cpu|cuda|gpu)(?::(\d+))?", str(device).strip().lower())
    if match is None:
        raise BadArgument(
            "device must be 'auto', 'cpu', 'cuda:N', 'gpu:N' or a device of the model's own "
            f"framework, not {device!r}.",
            "device",
        )
    is_gpu, index = match[1] != "cpu", int(match[2]) if match[2] else None
    if is_gpu and (index or 0) >= num_gpus:
        raise BadArgument(
            f"device is {device!r}, but the model's framework sees {num_gpus} GPUs. Use 'auto' "
            "or 'cpu', or run `neutral-train doctor`.",
            "device",
        )
    return is_gpu, _own_gpu(num_gpus) if is_gpu and index is None else index


def _own_gpu(num_gpus: int) -> int | None:
    """A launcher that shows each rank only its own GPU gives it the index 0."""
    launch = _launch.detect()
    return launch.local_rank % num_gpus if num_gpus and launch.world_size > 1 else None
