"""How many threads a process should compute with."""

import math
import os
from contextlib import suppress
from pathlib import Path

from neutral_train.errors import UsageError
from neutral_train.utils import launchers


def usable_cores(num_processes: int = 1) -> int:
    """Count the cores for each of several processes that share this one's."""
    return _share(_affinity(0), num_processes)


def cores_for_this_rank() -> int:
    """The host's ranks share the launcher's cores, and a pinned rank cannot exceed its own."""
    with suppress(UsageError, OSError):  # A faulty environment is reported when the ranks connect.
        launch = launchers.detect()
        if (launch.local_size or 1) > 1:
            return _share(_cores_of_job(launch), launch.local_size or 1)
    return usable_cores()


def _cores_of_job(launch: launchers.Launch) -> int:
    if launch.launcher == "slurm":  # Its daemon does not run on the step's cores.
        count = os.environ.get("SLURM_CPUS_ON_NODE", "")
        return int(count) if count.isdecimal() else _affinity(0)
    return max(_affinity(0), _affinity(launchers.launcher_process()[0]))


def _share(num_cores: int, num_processes: int) -> int:
    with suppress(OSError, ValueError):  # No cgroup file, or no quota in it.
        quota, period = map(int, Path("/sys/fs/cgroup/cpu.max").read_text().split())
        num_cores = min(num_cores, math.ceil(quota / period))
    return max(1, min(_affinity(0), num_cores // num_processes))


def _affinity(pid: int) -> int:
    if hasattr(os, "sched_getaffinity"):
        return len(os.sched_getaffinity(pid))
    return os.cpu_count() or 1
