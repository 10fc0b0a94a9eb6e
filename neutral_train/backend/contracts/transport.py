"""What the library needs from torch.distributed or MPI."""

from abc import ABC, abstractmethod
from typing import Any

import numpy as np
from numpy.typing import NDArray

from neutral_train.utils.launchers import Launch

Bytes = NDArray[np.uint8]


class Transport(ABC):
    rank: int
    world_size: int
    timeout: float
    takes_dlpack = False
    takes_gpu_dlpack = False

    @abstractmethod
    def all_gather(self, row: Bytes, timeout: float) -> Bytes:
        """Return one row for each rank. It must not share a queue with `broadcast` and `sum`."""

    @abstractmethod
    def broadcast(self, buffer: Bytes, source: int) -> None: ...

    @abstractmethod
    def sum(self, buffer: Any) -> None: ...

    @abstractmethod
    def all_gather_in(self, group: Any, value: Any) -> list[Any]:
        """Gather within one of the engine's own groups."""

    @abstractmethod
    def trouble_in(self, error: Exception) -> type[OSError] | None:
        """Return TimeoutError or ConnectionError, if that is what `error` means."""

    def is_open(self) -> bool:
        return True

    # Where the others cannot tell that a process has ended, it must say so.
    needs_goodbye = False


class Connector(ABC):
    name: str

    @abstractmethod
    def is_installed(self) -> bool: ...

    def joined(self) -> tuple[int, int] | None:
        """Return the rank and the world's size if the user's own code has connected."""
        return None

    @abstractmethod
    def connect(self, launch: Launch, timeout: float, any_port: bool) -> Transport: ...

    @abstractmethod
    def launcher(self, num_processes: int, module: str) -> list[str]:
        """Return the command that runs a Python module in several processes of this host."""
