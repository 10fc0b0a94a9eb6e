"""Replaces this process with the real launcher, which starts the command again on every rank."""

import os
import sys
from collections.abc import Sequence
from typing import NoReturn

from neutral_train._cores import usable_cores
from neutral_train._imports import install_command
from neutral_train._launch import SWITCH
from neutral_train.distributed._world import engines
from neutral_train.errors import MissingDependencyError, UsageError


def relaunch(num_processes: int, argv: Sequence[str]) -> NoReturn:
    if os.environ.get(SWITCH) == "0":
        raise UsageError(f"--nproc needs the ranks to connect, but {SWITCH} is 0. Unset it.")
    engine = next((each for each in engines() if each.is_installed()), None)
    if engine is None:
        raise MissingDependencyError(f"--nproc needs PyTorch or mpi4py: {install_command('mpi')}.")
    command = [*engine.launcher(num_processes, "neutral_train"), *argv]
    os.environ.setdefault("OMP_NUM_THREADS", str(usable_cores(num_processes)))
    sys.stdout.flush()
    os.execv(command[0], command)
