"""MPI, through mpi4py. Importing `mpi4py.MPI` starts MPI, so that waits for `connect`."""

import importlib.util
import os
import shutil
import socket
import sys
import sysconfig
import time
from dataclasses import replace
from typing import Any

import numpy as np

from neutral_train.backend.contracts.transport import Bytes, Connector, Transport
from neutral_train.errors import DistributedError, MissingDependencyError
from neutral_train.utils.imports import install_command
from neutral_train.utils.launchers import Launch
from neutral_train.utils.ports import free_port

_GET_AN_MPI = "Install one: `pip install mpich`, or your system's Open MPI or MPICH."
_MOST_BYTES = 2**30  # MPI counts in 32 bits.
_SECONDS_OF_SPINNING = 0.2


class MPIConnector(Connector):
    name = "mpi"

    def is_installed(self) -> bool:
        return importlib.util.find_spec("mpi4py") is not None

    def connect(self, launch: Launch, timeout: float, any_port: bool) -> "MPITransport":
        if not self.is_installed():
            raise MissingDependencyError(
                f"Several processes need PyTorch or mpi4py: {install_command('mpi')}."
            )
        try:
            mpi = importlib.import_module("mpi4py.MPI")
        except (ImportError, RuntimeError) as error:
            raise MissingDependencyError(f"mpi4py finds no MPI library. {_GET_AN_MPI}") from error
        if mpi.COMM_WORLD.size != launch.world_size:
            raise DistributedError(
                f"{launch.launcher} started {launch.world_size} processes, but MPI sees "
                f"{mpi.COMM_WORLD.size}. Use the mpiexec of the MPI that mpi4py loads "
                f"({mpi.get_vendor()[0]}), or `srun --mpi=pmix` or `--mpi=pmi2`."
            )
        return MPITransport(mpi, timeout)

    def with_address(self, launch: Launch, timeout: float) -> Launch:
        """mpiexec does not say where rank 0 is, which another engine needs to know."""
        world = self.connect(launch, timeout, False).world
        hosts = world.allgather(socket.gethostname())
        port = world.bcast(launch.port or (free_port() if launch.rank == 0 else None))
        address = launch.address or ("127.0.0.1" if len(set(hosts)) == 1 else hosts[0])
        return replace(launch, address=address, port=port)

    def launcher(self, num_processes: int, module: str) -> list[str]:
        folders = os.pathsep.join([sysconfig.get_path("scripts"), os.environ.get("PATH", "")])
        if (mpiexec := shutil.which("mpiexec", path=folders)) is None:
            raise MissingDependencyError(f"There is no mpiexec on the PATH. {_GET_AN_MPI}")
        return [mpiexec, "-n", str(num_processes), sys.executable, "-m", module]


class MPITransport(Transport):
    needs_goodbye = True

    def __init__(self, mpi: Any, timeout: float) -> None:
        self._mpi = mpi
        # Copies, so that the user's own MPI calls cannot be matched with ours.
        self.world, self._bulk = mpi.COMM_WORLD.Dup(), mpi.COMM_WORLD.Dup()
        self.rank, self.world_size, self.timeout = self.world.rank, self.world.size, timeout
        self._unfinished: list[Any] = []  # MPI may still write to their buffers.
        self._will_abort = False
        previous_hook = sys.excepthook

        def abort_after_reporting(*exception: Any) -> None:
            previous_hook(*exception)
            self._abort_at_exit()

        sys.excepthook = abort_after_reporting

    def _abort_at_exit(self) -> None:
        """A normal exit waits for every rank, and would do so for ever."""
        self._will_abort = True
        importlib.import_module("mpi4py.run").set_abort_status(1)

    def is_open(self) -> bool:
        return not self._will_abort and not self._mpi.Is_finalized()

    def _wait(self, request: Any, timeout: float, *buffers: Any) -> None:
        """MPI has no timeout, and moves data only while it is asked."""
        started = time.monotonic()
        while not request.Test():
            waited = time.monotonic() - started
            if waited > timeout:
                self._unfinished.append((request, buffers))
                self._abort_at_exit()
                raise TimeoutError
            if waited > _SECONDS_OF_SPINNING:
                time.sleep(1e-4 if waited < 5 else 1e-3)
            elif hasattr(os, "sched_yield"):
                os.sched_yield()

    def all_gather(self, row: Bytes, timeout: float) -> Bytes:
        rows = np.empty((self.world_size, len(row)), np.uint8)
        self._wait(self.world.Iallgather(row, rows), timeout, row, rows)
        return rows

    def broadcast(self, buffer: Bytes, source: int) -> None:
        for start in range(0, len(buffer), _MOST_BYTES):
            part = buffer[start : start + _MOST_BYTES]
            self._wait(self._bulk.Ibcast(part, source), self.timeout, part)

    def sum(self, buffer: Any) -> None:
        self._wait(self._bulk.Iallreduce(self._mpi.IN_PLACE, buffer), self.timeout, buffer)

    def all_gather_in(self, group: Any, value: Any) -> list[Any]:
        self._wait(group.Ibarrier(), self.timeout)
        return list(group.allgather(value))

    def trouble_in(self, error: Exception) -> type[OSError] | None:
        if isinstance(error, self._mpi.Exception):
            return ConnectionError
        return TimeoutError if type(error) is TimeoutError and self._unfinished else None
