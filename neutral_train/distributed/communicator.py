"""Collectives that explain themselves.

Every exchange carries its purpose. So ranks that have drifted apart, or one that has failed, are
found at the next exchange, whichever that is, instead of hanging or mixing up their messages.
"""

import atexit
import json
import os
import pickle
import struct
import time
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from enum import IntEnum
from typing import Any, NamedTuple, TypeVar

import numpy as np
from numpy.typing import NDArray

from neutral_train.backend.contracts import Communicator
from neutral_train.backend.contracts.transport import Bytes, Transport
from neutral_train.errors import DistributedError, TrainingInterrupted
from neutral_train.utils.launchers import enrol

Value = TypeVar("Value")

TIMEOUT_VARIABLE = "NEUTRAL_TRAIN_TIMEOUT"
_SECONDS_TO_TELL_A_FAILURE = 5.0
_SECONDS_WORTH_A_CHECKPOINT = 60.0
_HEADER = struct.Struct("<BQ119s")  # The kind, the payload's length and the purpose.
_ROOM = 1920  # Bytes of payload that travel with the header. A longer one follows by broadcast.


class _Kind(IntEnum):
    EXCHANGE = 0
    ROLL_CALL = 1
    FAILURE = 2
    GOODBYE = 3


class _Frame(NamedTuple):
    kind: int
    length: int
    purpose: str
    payload: bytes


class LostRankError(DistributedError):
    """Its process has ended, which is no fault if nothing is needed from it."""


class LocalCommunicator(Communicator):
    """A world of one, and the base that says what the core may ask of any world."""

    rank, world_size = 0, 1

    def exchange(self, value: Value, purpose: str) -> list[Value]:
        return [value]

    def exchange_json(self, value: Any, purpose: str) -> list[Any]:
        return [value]

    def gather(self, value: Value, destination: int, purpose: str) -> list[Value]:
        return [value]

    def exchange_in(self, group: Any, value: Value, purpose: str) -> list[Value]:
        return [value]

    def broadcast(self, buffer: NDArray[Any], source: int, purpose: str) -> None:
        pass

    def sum(self, buffer: Any, purpose: str) -> None:
        pass

    def waiting_for(self, purpose: str) -> AbstractContextManager[object]:
        return nullcontext()

    def are_all_at(self, purpose: str) -> bool:
        """Ask whether every rank has come here. Those that wait at an exchange go on waiting."""
        return True

    def share_failure(self, error: BaseException, is_patient: bool = False) -> bool:
        """Make the other ranks raise at their next exchange. Return whether all can still meet."""
        return True

    def failing_together(self) -> AbstractContextManager[object]:
        """An exception inside makes the other ranks raise at their next exchange."""
        return nullcontext()


class GroupCommunicator(LocalCommunicator):
    def __init__(self, transport: Transport) -> None:
        self.transport = transport
        self.rank, self.world_size = transport.rank, transport.world_size
        self.takes_dlpack = transport.takes_dlpack
        self.takes_gpu_dlpack = transport.takes_gpu_dlpack
        self._trouble: DistributedError | None = None  # Once set, nothing more can be sent.
        self._pid = os.getpid()
        enrol()
        if transport.needs_goodbye:
            atexit.register(self._say_goodbye)

    def exchange(self, value: Value, purpose: str) -> list[Value]:
        return list(map(pickle.loads, self._collect(_pickled(value), purpose)))

    def exchange_json(self, value: Any, purpose: str) -> list[Any]:
        own = json.dumps(value).encode()
        return [json.loads(bytes(each)) for each in self._collect(own, purpose)]

    def gather(self, value: Value, destination: int, purpose: str) -> list[Value]:
        payloads = self._collect(_pickled(value), purpose)
        return [pickle.loads(each) for each in payloads if self.rank == destination]

    def _collect(self, own: bytes, purpose: str) -> Iterator[Any]:
        frames = self._meet(_Kind.EXCHANGE, purpose, own)
        while any(frame.kind == _Kind.ROLL_CALL for frame in frames):
            frames = self._meet(_Kind.EXCHANGE, purpose, own)
        if len({frame.purpose for frame in frames}) > 1:
            raise _shared(_drifted_apart(frames))
        for rank, frame in enumerate(frames):
            payload: Any = frame.payload
            if frame.length > _ROOM:
                payload = _as_buffer(own) if rank == self.rank else np.empty(frame.length, np.uint8)
                self.broadcast(payload, rank, purpose)
            yield payload

    def exchange_in(self, group: Any, value: Value, purpose: str) -> list[Value]:
        with self.waiting_for(purpose):
            return self.transport.all_gather_in(group, value)

    def broadcast(self, buffer: NDArray[Any], source: int, purpose: str) -> None:
        if buffer.size:
            with self.waiting_for(purpose):
                self.transport.broadcast(buffer.reshape(-1).view(np.uint8), source)

    def sum(self, buffer: Any, purpose: str) -> None:
        with self.waiting_for(purpose):
            self.transport.sum(buffer)

    def are_all_at(self, purpose: str) -> bool:
        try:
            frames = self._meet(_Kind.ROLL_CALL, purpose)
        except LostRankError:
            return False
        return len({(frame.kind, frame.purpose) for frame in frames}) == 1

    def _meet(self, kind: _Kind, purpose: str, payload: bytes = b"") -> list[_Frame]:
        with self.waiting_for(purpose):
            frames = self._swap(kind, purpose, payload, self.transport.timeout)
        for rank, frame in enumerate(frames):
            if frame.kind == _Kind.FAILURE:
                text = frame.payload.decode(errors="ignore")
                if frame.purpose == "signal":
                    raise _shared(TrainingInterrupted(int(text)))
                raise _shared(DistributedError(f"Rank {rank} failed with {text}"))
            if frame.kind == _Kind.GOODBYE:
                raise _shared(LostRankError(f"Rank {rank} has ended, and is needed at {purpose}."))
        return frames

    def _swap(self, kind: _Kind, purpose: str, payload: bytes, timeout: float) -> list[_Frame]:
        header = _HEADER.pack(kind, len(payload), purpose.encode(errors="replace"))
        row = _as_buffer(header + payload[:_ROOM].ljust(_ROOM, b"\0"))
        frames = []
        for received in map(bytes, self.transport.all_gather(row, timeout)):
            their_kind, length, text = _HEADER.unpack_from(received)
            said = text.rstrip(b"\0").decode(errors="ignore")
            frames.append(_Frame(their_kind, length, said, received[_HEADER.size :][:length]))
        return frames

    @contextmanager
    def waiting_for(self, purpose: str) -> Iterator[None]:
        if self._trouble is not None:
            kind = type(self._trouble)
            raise _shared(kind(f"The ranks cannot meet at {purpose}. Earlier: {self._trouble}"))
        started = time.monotonic()
        try:
            yield
        except Exception as error:
            trouble = self.transport.trouble_in(error)
            if trouble is None:
                raise
            self._trouble = self._explain(trouble, purpose, time.monotonic() - started)
            raise _shared(self._trouble) from error

    def _explain(self, trouble: type[OSError], purpose: str, seconds: float) -> DistributedError:
        others = f"rank {1 - self.rank}" if self.world_size == 2 else "another rank"
        if trouble is TimeoutError:
            return DistributedError(
                f"Rank {self.rank} waited {seconds:.0f} s for {others} at {purpose}. That rank is "
                f"stuck or slow: see its log. If it only needs longer, raise {TIMEOUT_VARIABLE}."
            )
        return LostRankError(
            f"Rank {self.rank} lost {others} at {purpose}. That rank has failed, ended or been "
            "killed: see its own error, above or in its log."
        )

    @contextmanager
    def failing_together(self) -> Iterator[None]:
        try:
            yield
        except (Exception, SystemExit) as error:
            self.share_failure(error)
            raise

    def share_failure(self, error: BaseException, is_patient: bool = False) -> bool:
        if self._trouble is None and not hasattr(error, "_is_known_to_all_ranks"):
            seconds = _SECONDS_WORTH_A_CHECKPOINT if is_patient else _SECONDS_TO_TELL_A_FAILURE
            self._tell(_shared(error), min(seconds, self.transport.timeout))
        return self._trouble is None and not isinstance(error, LostRankError)

    def _tell(self, error: BaseException, seconds: float) -> None:
        purpose, text = "error", f"{type(error).__name__}: {error}"
        if isinstance(error, TrainingInterrupted):
            purpose, text = "signal", str(error.signal_number)
        try:
            self._swap(_Kind.FAILURE, purpose, text.encode(errors="replace")[:_ROOM], seconds)
        except Exception:  # The others are busy, and will find the connection closed.
            self._trouble = DistributedError(f"this rank failed with {text}")

    def _say_goodbye(self) -> None:
        if os.getpid() != self._pid or self._trouble is not None or not self.transport.is_open():
            return
        with suppress(TimeoutError):
            while any(f.kind != _Kind.GOODBYE for f in self._swap(_Kind.GOODBYE, "", b"", np.inf)):
                pass


Error = TypeVar("Error", bound=BaseException)


def _shared(error: Error) -> Error:
    vars(error)["_is_known_to_all_ranks"] = True
    return error


def _pickled(value: object) -> bytes:
    return pickle.dumps(value, pickle.HIGHEST_PROTOCOL)


def _as_buffer(data: bytes) -> Bytes:
    return np.frombuffer(bytearray(data), np.uint8)


def _drifted_apart(frames: list[_Frame]) -> DistributedError:
    first_ranks = {frame.purpose: rank for rank, frame in reversed(list(enumerate(frames)))}
    places = sorted((rank, purpose) for purpose, rank in first_ranks.items())
    return DistributedError(
        f"The ranks have drifted apart: {'; '.join(f'rank {r} is at {p}' for r, p in places)}. "
        "Every rank must make the same collective calls in the same order. Put work for one rank "
        "inside `with nt.distributed.alone():`."
    )
