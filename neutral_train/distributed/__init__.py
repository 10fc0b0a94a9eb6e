"""Several processes under torchrun, mpiexec or Slurm. Without a launcher there is one rank."""

import builtins
import sys
from collections.abc import Mapping
from typing import Any, TypeVar

import numpy as np

from neutral_train.backend.registry import backend_of_array
from neutral_train.backend.values import to_numpy
from neutral_train.distributed import connection
from neutral_train.distributed.connection import alone
from neutral_train.errors import UsageError
from neutral_train.utils.checks import check_bool, check_int, check_number, listing

__all__ = [
    "all_gather",
    "alone",
    "barrier",
    "gather",
    "get_rank",
    "get_world_size",
    "init_distributed",
    "is_main_process",
    "reduce_dict",
    "setup_print_for_distributed",
]

_Value = TypeVar("_Value")


def init_distributed(auto: bool = False, *, timeout: float | None = None) -> tuple[int, int, int]:
    """Connect to the other ranks, choose this one's GPU, and quiet `print` off rank 0.

    Args:
        auto: Get past a master port that is busy.
        timeout: How many seconds a rank waits for the others. None takes the environment's
            NEUTRAL_TRAIN_TIMEOUT, or 1800.

    Returns:
        The rank, the local rank and the world size. Without a launcher, (0, 0, 1).
    """
    timeout = None if timeout is None else check_number("timeout", timeout, 1)
    if connection.world(timeout, check_bool("auto", auto)).world_size == 1:
        connection.connect_framework_alone(timeout, auto)
    place = connection.place()
    if place.world_size > 1:
        setup_print_for_distributed(place.rank == 0)
    return place.rank, place.local_rank, place.world_size


def get_rank() -> int:
    """Return this process's number, from 0. It does not connect."""
    return connection.place().rank


def get_world_size() -> int:
    """Return the number of processes: 1 without a launcher."""
    return connection.place().world_size


def is_main_process() -> bool:
    """Say whether this is rank 0, which writes the files."""
    return get_rank() == 0


def barrier() -> None:
    """Wait until every rank has called this."""
    connection.world().exchange(None, "barrier()")


def all_gather(data: _Value, group: Any = None) -> list[_Value]:
    """Return every rank's picklable `data`, by rank. `group` is a process group or an MPI one."""
    if group is None:
        return connection.world().exchange(data, "all_gather()")
    return connection.world().exchange_in(group, data, "all_gather()")


def gather(data: _Value, dst: int = 0, group: Any = None) -> list[_Value]:
    """Return `all_gather(data, group)` on rank `dst`. The others get an empty list."""
    ranks = connection.world()
    if check_int("dst", dst) >= ranks.world_size:
        raise UsageError(f"dst is {dst}, but the ranks run from 0 to {ranks.world_size - 1}.")
    if group is None:
        return ranks.gather(data, dst, f"gather(dst={dst})")
    everything = ranks.exchange_in(group, data, f"gather(dst={dst})")
    return everything if ranks.rank == dst else []


def reduce_dict(input_dict: Mapping[str, Any], average: bool = True) -> dict[str, Any]:
    """Combine each entry over the ranks. Arrays keep their framework and device.

    Args:
        input_dict: Numbers or arrays, with the same keys and shapes on every rank.
        average: False adds them up.
    """
    ranks = connection.world()
    if ranks.world_size == 1:
        return dict(input_dict)
    own = {name: to_numpy(value) for name, value in input_dict.items()}
    everyone = ranks.exchange(own, "reduce_dict()")
    for rank, theirs in enumerate(everyone):
        if unshared := sorted(map(str, theirs.keys() ^ everyone[0].keys())):
            raise UsageError(
                f"reduce_dict needs the same keys on every rank, but ranks 0 and {rank} differ in "
                f"{listing(unshared)}."
            )
    reduced = {}
    for name, value in input_dict.items():
        parts = [theirs[name] for theirs in everyone]
        if len({p.shape for p in parts}) > 1 or any(p.dtype.kind not in "biufc" for p in parts):
            found = listing([f"{part.dtype} {list(part.shape)}" for part in parts])
            raise UsageError(f"reduce_dict needs numbers of one shape, but {name!r} is {found}.")
        reduced[name] = _like(value, (np.mean if average else np.sum)(parts, axis=0))
    return reduced


def _like(value: Any, result: Any) -> Any:
    if (backend := backend_of_array(value)) is not None:
        return backend.arrays.from_numpy(np.asarray(result), backend.arrays.device_of(value))
    return result if isinstance(value, (np.ndarray, np.generic)) else result.tolist()


def setup_print_for_distributed(is_master: bool) -> None:
    """Make `print` silent unless `is_master`, except with `force=True` or to another file."""
    original = getattr(builtins.print, "_unquieted", builtins.print)

    def print(*values: object, force: bool = False, **options: Any) -> None:
        if is_master or force or options.get("file") not in (None, sys.stdout):
            original(*values, **options)

    vars(print)["_unquieted"] = original
    print.__module__, print.__qualname__ = "builtins", "print"  # So that it still pickles.
    builtins.print = print
