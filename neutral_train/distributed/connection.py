"""This process's place among the ranks, and its one connection to them."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import replace

from neutral_train.backend.contracts.transport import Connector
from neutral_train.backend.registry import frameworks
from neutral_train.distributed.communicator import (
    TIMEOUT_VARIABLE,
    GroupCommunicator,
    LocalCommunicator,
)
from neutral_train.distributed.mpi import MPIConnector
from neutral_train.errors import UsageError
from neutral_train.utils import launchers
from neutral_train.utils.checks import check_choice, check_number
from neutral_train.utils.launchers import Launch

DEFAULT_TIMEOUT = 1800.0
_ENGINE_VARIABLE = "NEUTRAL_TRAIN_ENGINE"

_is_alone: ContextVar[bool] = ContextVar("is_alone", default=False)
_connected: GroupCommunicator | None = None


@contextmanager
def alone() -> Iterator[None]:
    """Inside, this process is rank 0 of 1: Loaders give everything, and nothing waits."""
    token = _is_alone.set(True)
    try:
        yield
    finally:
        _is_alone.reset(token)


def connectors() -> list[Connector]:
    """Return the engines in order of preference, or only the one that the user has named."""
    own = (framework.connector() for framework in frameworks().values())
    known = {engine.name: engine for engine in (*filter(None, own), MPIConnector())}
    if name := os.environ.get(_ENGINE_VARIABLE):
        return [known[check_choice(_ENGINE_VARIABLE, name, known)]]
    return list(known.values())


def place() -> Launch:
    """Say which rank this is, without connecting."""
    if _is_alone.get() or os.environ.get(launchers.SWITCH) == "0":
        return Launch()
    launch = launchers.detect()
    for engine in connectors():
        if joined := engine.joined():
            local_rank = launch.local_rank if launch.launcher else joined[0]
            return replace(launch, rank=joined[0], world_size=joined[1], local_rank=local_rank)
    return launch


def world(timeout: float | None = None, any_port: bool = False) -> LocalCommunicator:
    """Return the ranks, connecting to them the first time. That waits for all of them."""
    global _connected
    if _connected is not None and _connected.transport.is_open() and not _is_alone.get():
        if timeout is not None:
            _connected.transport.timeout = timeout
        return _connected
    launch = place()
    if launch.world_size == 1:
        return LocalCommunicator()
    _connected = _connect(launch, timeout or _timeout_from_environment(), any_port)
    return _connected


def whole_world() -> LocalCommunicator:
    """Return all ranks, even inside `alone`."""
    token = _is_alone.set(False)
    try:
        return world()
    finally:
        _is_alone.reset(token)


def connect_framework_alone(timeout: float | None, any_port: bool) -> None:
    """Under torchrun with one process, a script may still wrap its model for several."""
    launch, engine = place(), connectors()[0]
    if launch.launcher == "torchrun" and engine.is_installed() and not engine.joined():
        engine.connect(launch, timeout or _timeout_from_environment(), any_port)


def _connect(launch: Launch, timeout: float, any_port: bool) -> GroupCommunicator:
    candidates, mpi = connectors(), MPIConnector()
    engine = next((each for each in candidates if each.is_installed()), candidates[-1])
    needs_address = engine.name != mpi.name and not engine.joined() and not launch.address
    if needs_address and launch.launcher == "mpiexec" and mpi.is_installed():
        launch = mpi.with_address(launch, timeout)
    return GroupCommunicator(engine.connect(launch, timeout, any_port))


def _timeout_from_environment() -> float:
    text = os.environ.get(TIMEOUT_VARIABLE) or str(DEFAULT_TIMEOUT)
    try:
        return check_number(TIMEOUT_VARIABLE, float(text), 1)
    except ValueError:
        raise UsageError(
            f"{TIMEOUT_VARIABLE} must be a number of seconds, at least 1, not {text!r}."
        ) from None
