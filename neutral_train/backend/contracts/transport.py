"""What the library needs from torch.distributed or MPI."""

from abc import ABC, abstractmethod
from typing import Any

import numpy as np
from numpy.typing import NDArray

from neutral_train.utils.launchers import Launch

Bytes = NDArray[np.uint8]


class Transport(ABC):
    """The collectives of a connected job, on which the core builds its `Communicator`.

    Attributes:
        rank: This process's number.
        world_size: The number of processes.
        timeout: Seconds to wait in a collective.
        takes_dlpack: Whether `sum` takes a DLPack capsule of the host's memory.
        takes_gpu_dlpack: The same for a GPU's memory.
        needs_goodbye: True where the others cannot tell that a process has ended, so that it must
            say so.
    """

    rank: int
    world_size: int
    timeout: float
    takes_dlpack = False
    takes_gpu_dlpack = False
    needs_goodbye = False

    @abstractmethod
    def all_gather(self, row: Bytes, timeout: float) -> Bytes:
        """Return one row for each rank. It must not share a queue with `broadcast` and `sum`.

        Args:
            row: Of the same length on every rank.
            timeout: In seconds.
        """

    @abstractmethod
    def broadcast(self, buffer: Bytes, source: int) -> None:
        """Fill a buffer from another rank's.

        Args:
            buffer: Of the same length on every rank.
            source: That rank.
        """

    @abstractmethod
    def sum(self, buffer: Any) -> None:
        """Add up the ranks' buffers, in place.

        Args:
            buffer: As for `Communicator.sum`.
        """

    @abstractmethod
    def all_gather_in(self, group: Any, value: Any) -> list[Any]:
        """Gather within one of the engine's own groups.

        Args:
            group: A process group.
            value: Anything picklable.
        """

    @abstractmethod
    def trouble_in(self, error: Exception) -> type[OSError] | None:
        """Return TimeoutError or ConnectionError, if that is what `error` means.

        Args:
            error: What a collective raised.
        """

    def is_open(self) -> bool:
        """False once the user's own code has closed the connection."""
        return True


class Connector(ABC):
    """A means of connecting processes, known without importing it.

    Attributes:
        name: Its name in `NEUTRAL_TRAIN_ENGINE`.
    """

    name: str

    @abstractmethod
    def is_installed(self) -> bool:
        """Whether `connect` has what it needs."""

    def joined(self) -> tuple[int, int] | None:
        """Return the rank and the world's size if the user's own code has connected."""
        return None

    @abstractmethod
    def connect(self, launch: Launch, timeout: float, any_port: bool) -> Transport:
        """Join the job's other ranks.

        Args:
            launch: This process's rank and the address of rank 0, as its launcher gave them.
            timeout: In seconds.
            any_port: Whether another port may be used if the given one is busy.
        """

    @abstractmethod
    def launcher(self, num_processes: int, module: str) -> list[str]:
        """Return the command that runs a Python module in several processes of this host.

        Args:
            num_processes: How many.
            module: The module's name.
        """
