"""Device names, spelt the same for every backend."""

import os
import re

from neutral_train.utils import launchers
from neutral_train.utils.checks import BadArgument

_VISIBILITY = ("CUDA_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES")


def parse_device(device: object, num_gpus: int) -> tuple[bool, int | None]:
    """Return whether a device is a GPU, and its index if it has one. A rank defaults to its own.

    Args:
        device: "auto", "cpu", "cuda:1" or "gpu:1".
        num_gpus: How many the framework sees.
    """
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
    launch = launchers.detect()
    if not num_gpus or launch.world_size == 1:
        return None
    num_ranks = launch.least_local_size
    if num_ranks > num_gpus and num_ranks > (on_host := _gpus_on_host(launch, num_gpus)):
        raise BadArgument(
            f"This host has {num_ranks} ranks but only {on_host} GPU{'s' * (on_host > 1)}, and "
            "each rank needs its own. Start fewer ranks on it, or use device='cpu'.",
            "device",
        )
    return launch.local_rank % num_gpus


def _gpus_on_host(launch: launchers.Launch, num_visible: int) -> int:
    count = os.environ.get("SLURM_GPUS_ON_NODE", "")
    if launch.launcher == "slurm" and count.isdecimal():
        return max(int(count), num_visible)
    _, of_launcher = launchers.launcher_process()
    if any(os.environ.get(name) != of_launcher.get(name) for name in _VISIBILITY):
        return num_visible * launch.least_local_size  # Each rank has been shown its own.
    return num_visible
