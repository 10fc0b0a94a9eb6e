"""How many threads a process should compute with."""

import math
import os
from contextlib import suppress
from pathlib import Path

from neutral_train import _launch
from neutral_train.errors import UsageError


def usable_cores(num_processes: int = 1) -> int:
    """Count a process's share of this host's cores, within its affinity and a container's quota."""
    on_host = os.cpu_count() or 1
    with suppress(OSError, ValueError):  # No cgroup file, or no quota in it.
        quota, period = map(int, Path("/sys/fs/cgroup/cpu.max").read_text().split())
        on_host = min(on_host, math.ceil(quota / period))
    allowed = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else on_host
    return max(1, min(allowed, on_host // num_processes))


def cores_for_this_rank() -> int:
    with suppress(UsageError):  # A faulty environment is reported when the ranks connect.
        return usable_cores(_launch.detect().local_size or 1)
    return usable_cores()
