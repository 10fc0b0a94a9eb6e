"""Starts the command again on every rank, through the real launcher, and passes signals on."""

import ctypes
import os
import signal
import subprocess
import sys
import tempfile
import threading
from collections.abc import Sequence
from contextlib import suppress
from types import FrameType
from typing import IO, NoReturn

from neutral_train.distributed.connection import connectors
from neutral_train.errors import MissingDependencyError, UsageError
from neutral_train.utils.cores import usable_cores
from neutral_train.utils.imports import install_command
from neutral_train.utils.launchers import PID_FOLDER, SWITCH, rank_pids

_PASSED_ON = ("SIGTERM", "SIGUSR1", "SIGINT", "SIGHUP")
_PR_SET_PDEATHSIG = 1


def relaunch(num_processes: int, argv: Sequence[str]) -> NoReturn:
    if os.environ.get(SWITCH) == "0":
        raise UsageError(f"--nproc needs the ranks to connect, but {SWITCH} is 0. Unset it.")
    connector = next((each for each in connectors() if each.is_installed()), None)
    if connector is None:
        raise MissingDependencyError(f"--nproc needs PyTorch or mpi4py: {install_command('mpi')}.")
    command = [*connector.launcher(num_processes, "neutral_train"), *argv]
    os.environ.setdefault("OMP_NUM_THREADS", str(usable_cores(num_processes)))
    print(end="", flush=True)
    # A new interpreter, so that the framework and the model of this one are not held all along.
    code = f"import sys, {__name__} as m; sys.exit(m.supervise(sys.argv[2:], sys.argv[1] == 'mpi'))"
    os.execv(sys.executable, [sys.executable, "-c", code, connector.name, *command])


def supervise(command: Sequence[str], relays_output: bool) -> int:
    """Run a launcher to its end and return the exit status. Signals go straight to its ranks.

    The launchers cannot be left to it: torchrun dies of SIGUSR1 and kills ranks that take 30 s to
    save, and mpiexec dies of SIGHUP or of output that it cannot write.
    """
    received: list[int] = []

    def pass_on(number: int, frame: FrameType | None) -> None:
        received.append(number)
        if not (ranks := rank_pids(folder)):  # They are still starting, and have nothing to save.
            launcher.terminate()
        for pid in ranks:
            with suppress(ProcessLookupError):
                os.kill(pid, number)

    output = subprocess.PIPE if relays_output else None
    with tempfile.TemporaryDirectory() as folder:
        launcher = subprocess.Popen(
            command,
            stdout=output,
            stderr=output,
            env=os.environ | {PID_FOLDER: folder},
            start_new_session=True,  # Out of reach of the terminal's signals.
            preexec_fn=_end_with_parent if sys.platform == "linux" else None,
        )
        numbers = [getattr(signal, name) for name in _PASSED_ON if hasattr(signal, name)]
        numbers = [each for each in numbers if signal.getsignal(each) != signal.SIG_IGN]
        for number in numbers:
            signal.signal(number, pass_on)
        pipes = [(launcher.stdout, 1), (launcher.stderr, 2)] if relays_output else []
        relays = [threading.Thread(target=_relay, args=each) for each in pipes]
        for relay in relays:
            relay.start()
        status = launcher.wait()
        for number in numbers:
            signal.signal(number, signal.SIG_DFL)
    if status and received:
        return 128 + received[0]
    return status if status >= 0 else 128 - status


def _end_with_parent() -> None:
    """SIGKILL cannot be passed on, so the kernel is asked to tell the launcher."""
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGTERM)


def _relay(pipe: IO[bytes], descriptor: int) -> None:
    while data := os.read(pipe.fileno(), 2**16):
        with suppress(OSError):  # Nobody is reading any more.
            while data:
                data = data[os.write(descriptor, data) :]
