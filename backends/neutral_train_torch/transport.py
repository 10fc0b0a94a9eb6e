"""Collectives over torch.distributed: gloo on the host, NCCL between GPUs."""

import atexit
import os
import time
from datetime import timedelta
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from numpy.typing import NDArray
from torch._C._distributed_c10d import AllgatherOptions
from torch.utils.dlpack import from_dlpack

from neutral_train.backend.contracts import Launch, Transport
from neutral_train.backend.helpers import cores_for_this_rank
from neutral_train.errors import DistributedError, NeutralTrainError
from neutral_train_torch.rendezvous import open_store

_SECONDS_OF_YIELDING = 0.01
_SIGNS_OF_A_TIMEOUT = ("Timed out waiting", "timed out after", "collective operation timeout")
_SIGNS_OF_A_LOSS = ("by peer", "pair closure", "Socket closed", "Broken pipe", "ncclRemoteError")


class TorchTransport(Transport):
    def __init__(self, launch: Launch, timeout: float, any_port: bool) -> None:
        self.timeout = timeout
        patience = timedelta(seconds=timeout)
        try:
            if not dist.is_initialized():
                _join(launch, timeout, any_port)
            # Groups of our own: DistributedDataParallel may be in the middle of using the default.
            self._control: Any = dist.new_group(backend="gloo", timeout=patience)
            self._bulk: Any = dist.new_group(backend="gloo", timeout=patience)
        except RuntimeError as error:
            if isinstance(error, NeutralTrainError):
                raise
            raise DistributedError(
                f"Rank {launch.rank} could not join the others through {launch.address}:"
                f"{launch.port}: {str(error).splitlines()[0]} Check that every rank runs and can "
                "reach that address. With several network interfaces, set GLOO_SOCKET_IFNAME."
            ) from error
        self._default = dist.group.WORLD
        atexit.register(self._close, os.getpid())
        self.rank, self.world_size = dist.get_rank(), dist.get_world_size()
        self.takes_dlpack = True
        self.takes_gpu_dlpack = torch.cuda.is_available()  # MXNet may have GPUs that it lacks.
        if (launch.local_size or 1) > 1 and not os.environ.get("OMP_NUM_THREADS"):
            # Only torchrun sets that. Elsewhere each rank would take all of the host's cores.
            torch.set_num_threads(min(torch.get_num_threads(), cores_for_this_rank()))

    def _close(self, pid: int) -> None:
        """Under mpiexec, an ended rank waits for the others. Its closed sockets tell them so."""
        if os.getpid() == pid:
            for group in (self._control, self._bulk) if self.is_open() else ():
                dist.destroy_process_group(group)
            self._control = self._bulk = self._default = group = None
            self._kept: Any = None

    def is_open(self) -> bool:
        return dist.is_initialized() and dist.group.WORLD is self._default

    def all_gather(self, row: NDArray[np.uint8], timeout: float) -> NDArray[np.uint8]:
        rows = np.empty((self.world_size, len(row)), np.uint8)
        options = AllgatherOptions()
        options.timeout = timedelta(seconds=timeout)
        outputs = [torch.from_numpy(each) for each in rows]
        inputs = [torch.from_numpy(row)]
        work = self._control.allgather([outputs], inputs, options)
        # If gloo's thread frees NumPy's memory while Python exits, the process aborts.
        self._kept = (work, inputs, outputs)
        wait_for(work)
        return rows

    def broadcast(self, buffer: NDArray[np.uint8], source: int) -> None:
        dist.broadcast(torch.from_numpy(buffer), source, self._bulk)

    def sum(self, buffer: Any) -> None:
        tensor = torch.from_numpy(buffer) if isinstance(buffer, np.ndarray) else from_dlpack(buffer)
        dist.all_reduce(tensor, group=None if tensor.is_cuda else self._bulk)
        if tensor.is_cuda:  # The memory's owner does not know PyTorch's streams.
            torch.cuda.synchronize(tensor.device)

    def all_gather_in(self, group: Any, value: Any) -> list[Any]:
        values: list[Any] = [None] * dist.get_world_size(group)
        dist.all_gather_object(values, value, group)
        return values

    def trouble_in(self, error: Exception) -> type[OSError] | None:
        if not isinstance(error, RuntimeError) or isinstance(error, NeutralTrainError):
            return None
        if any(sign in str(error) for sign in _SIGNS_OF_A_TIMEOUT):
            return TimeoutError
        return ConnectionError if any(sign in str(error) for sign in _SIGNS_OF_A_LOSS) else None


def wait_for(work: Any) -> None:
    """A thread that sleeps is woken late where the ranks fill the cores, so it first yields."""
    deadline = time.monotonic() + _SECONDS_OF_YIELDING
    while hasattr(os, "sched_yield") and not work.is_completed() and time.monotonic() < deadline:
        os.sched_yield()
    work.wait()


def _join(launch: Launch, timeout: float, any_port: bool) -> None:
    backend = "gloo"
    if torch.cuda.is_available():
        torch.cuda.set_device(launch.local_rank % torch.cuda.device_count())
        backend = "cpu:gloo,cuda:nccl" if dist.is_nccl_available() else backend
    dist.init_process_group(
        backend,
        store=open_store(launch, timeout, any_port),
        rank=launch.rank,
        world_size=launch.world_size,
        timeout=timedelta(seconds=timeout),
    )
    atexit.register(_leave, os.getpid())


def _leave(pid: int) -> None:
    if os.getpid() == pid and dist.is_initialized():
        dist.destroy_process_group()
