"""Loads batches in worker processes.

Each worker has a pipe of its own and a fixed share of the batches. Unlike a pool's shared queue,
that leaves no lock to hang on when either side is killed.
"""

import atexit
import multiprocessing
import multiprocessing.util  # Registers its exit handler, which must come before ours.
import pickle
import signal
import sys
import traceback
from collections.abc import Callable, Iterator
from contextlib import suppress
from multiprocessing.connection import Connection
from multiprocessing.process import BaseProcess
from typing import Any

from neutral_train.backend.registry import imported_backends
from neutral_train.errors import DataError
from neutral_train.utils.launchers import STOP_SIGNAL_NAMES


class WorkerTraceback(Exception):
    """Carries a worker's traceback as the cause of the error that it raised."""


def map_in_workers(load: Callable[[int], Any], positions: range, workers: int) -> Iterator[Any]:
    context: Any = multiprocessing.get_context("fork" if sys.platform == "linux" else "spawn")
    processes: list[BaseProcess] = []
    pipes: list[Connection] = []

    def stop() -> None:
        for process in processes:
            process.kill()
            process.join()
        for pipe in pipes:
            pipe.close()

    atexit.register(stop)
    try:
        for number in range(min(workers, len(positions))):
            receiver, sender = context.Pipe(duplex=False)
            pipes.append(receiver)
            arguments = (load, positions[number::workers], sender, pipes)
            process = context.Process(target=_worker_loop, args=arguments, daemon=True)
            process.start()
            processes.append(process)
            sender.close()
        for turn in range(len(positions)):
            yield _receive(pipes[turn % workers], processes[turn % workers])
    finally:
        atexit.unregister(stop)
        stop()


def _receive(pipe: Connection, process: BaseProcess) -> Any:
    try:
        result, failure = pipe.recv()
    except (EOFError, OSError):
        process.join()
        raise DataError(
            f"A data worker died with exit code {process.exitcode}. -9 usually means that memory "
            "ran out. Try workers=0 to see the cause."
        ) from None
    if failure:
        raise result from WorkerTraceback(failure)
    return result


def _worker_loop(
    load: Callable[[int], Any], positions: range, sender: Connection, receivers: list[Connection]
) -> None:
    for receiver in receivers:  # Otherwise a send would not fail once the parent is gone.
        receiver.close()
    # A terminal or a job scheduler signals every process. The parent decides when to stop.
    for name in STOP_SIGNAL_NAMES:
        if hasattr(signal, name):
            signal.signal(getattr(signal, name), signal.SIG_IGN)
    for backend in imported_backends():
        backend.arrays.prepare_worker()
    with suppress(BrokenPipeError):
        for position in positions:
            try:
                message = pickle.dumps((load(position), None), pickle.HIGHEST_PROTOCOL)
            except Exception as error:
                sender.send((_picklable(error), traceback.format_exc()))
                return
            sender.send_bytes(message)


def _picklable(error: Exception) -> Exception:
    try:
        pickle.loads(pickle.dumps(error))
    except Exception:
        return DataError(f"A data worker raised {type(error).__name__}: {error}")
    return error
