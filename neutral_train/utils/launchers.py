"""Recognises torchrun, mpiexec and Slurm from the environment that they give a process."""

import os
import re
import socket
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from neutral_train.errors import UsageError

STOP_SIGNAL_NAMES = ("SIGTERM", "SIGUSR1", "SIGINT", "SIGHUP")
SWITCH = "NEUTRAL_TRAIN_DISTRIBUTED"
PID_FOLDER = "NEUTRAL_TRAIN_PID_FOLDER"  # Where `--nproc` wants the ranks' process ids.


@dataclass(frozen=True)
class Launch:
    launcher: str | None = None  # "torchrun", "mpiexec" or "slurm".
    rank: int = 0
    world_size: int = 1
    local_rank: int = 0
    local_size: int | None = None
    address: str | None = None  # Of rank 0.
    port: int | None = None
    job: str | None = None  # The same after a restart, and in no other job.
    attempt: int = 0
    least_local_size: int = 1  # What is certain, also where the launcher gives no `local_size`.


class _Variables(NamedTuple):
    launcher: str
    rank: str
    world_size: str
    local_rank: str
    local_size: str


# The innermost first: torchrun and mpiexec are often started by srun.
_KNOWN = (
    _Variables("torchrun", "RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE"),
    _Variables(
        "mpiexec",
        "OMPI_COMM_WORLD_RANK",
        "OMPI_COMM_WORLD_SIZE",
        "OMPI_COMM_WORLD_LOCAL_RANK",
        "OMPI_COMM_WORLD_LOCAL_SIZE",
    ),
    _Variables("mpiexec", "PMI_RANK", "PMI_SIZE", "MPI_LOCALRANKID", "MPI_LOCALNRANKS"),
    _Variables("slurm", "SLURM_PROCID", "SLURM_STEP_NUM_TASKS", "SLURM_LOCALID", ""),
    _Variables("slurm", "SLURM_PROCID", "SLURM_NTASKS", "SLURM_LOCALID", ""),
)


def detect(environ: Mapping[str, str] = os.environ) -> Launch:
    names = next((each for each in _KNOWN if _is_launched_by(each, environ)), None)
    if names is None or environ.get(SWITCH) == "0":
        return Launch()
    rank, size = _number(environ, names.rank) or 0, _number(environ, names.world_size) or 0
    if rank >= size:
        raise UsageError(
            f"{names.rank} is {rank} and {names.world_size} is {size}, but ranks run from 0 to one "
            f"less than their number. Correct them, or set {SWITCH}=0 to run alone."
        )
    local_rank, local_size = _number(environ, names.local_rank), _number(environ, names.local_size)
    address, port = environ.get("MASTER_ADDR") or None, _number(environ, "MASTER_PORT")
    job = None
    attempt = _number(environ, "SLURM_RESTART_COUNT") or 0
    if job_id := environ.get("SLURM_JOB_ID"):
        job = f"slurm {job_id}"
    if names.launcher == "slurm":
        hosts = ("SLURM_STEP_NODELIST", "SLURM_JOB_NODELIST", "SLURM_NODELIST")
        address = address or first_host(next(filter(None, map(environ.get, hosts)), ""))
        port = port or _port_of_step(environ)
        local_size = _tasks_on_this_host(environ)
    elif restarts := _number(environ, "TORCHELASTIC_RESTART_COUNT"):
        attempt = attempt * 1000 + restarts
    if job is None and "TORCHELASTIC_RESTART_COUNT" in environ:
        # The run id is "none" unless the user chooses one. The agent outlives its workers.
        job = f"torchrun {environ.get('TORCHELASTIC_RUN_ID')} {socket.gethostname()} {os.getppid()}"
    return Launch(
        names.launcher,
        rank,
        size,
        rank if local_rank is None else local_rank,
        local_size,
        address,
        port,
        job,
        attempt,
        local_size or (local_rank or 0) + 1,
    )


def _is_launched_by(names: _Variables, environ: Mapping[str, str]) -> bool:
    if not (environ.get(names.rank) and environ.get(names.world_size)):
        return False
    if names.rank == "PMI_RANK":  # srun offers PMI too, to programs that may never start MPI.
        return names.local_rank in environ or "SLURM_PROCID" not in environ
    if names.launcher != "slurm":
        return True
    # A batch script or a shell is one process, however many tasks its job may start.
    if "SLURM_PTY_PORT" in environ and _is_in_interactive_shell(environ):
        return False
    is_shell = environ.get("SLURM_JOB_NAME") in ("bash", "interactive")
    is_step = names.world_size == "SLURM_STEP_NUM_TASKS"
    return is_step or not (is_shell or environ.get("ENVIRONMENT") == "BATCH")


def _is_in_interactive_shell(environ: Mapping[str, str]) -> bool:
    """The steps that such a shell starts inherit SLURM_PTY_PORT, but get no terminal.

    `srun --pty` gives one to task 0 alone, and the other tasks' shells end at once.
    """
    if (_number(environ, "SLURM_STEP_NUM_TASKS") or 1) == 1:
        return True
    task = _number(environ, "SLURM_TASK_PID")
    if _number(environ, "SLURM_PROCID") or task in (None, os.getpid()):
        return False
    for pid in (task, os.getpid()):  # A container may hide the task.
        with suppress(OSError):  # Not psutil, which misses a terminal from outside a container.
            return Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].split()[4] != b"0"
    return False


def _tasks_on_this_host(environ: Mapping[str, str]) -> int | None:
    """Slurm writes 4, 4 and 3 tasks on three hosts as "4(x2),3"."""
    text = environ.get("SLURM_STEP_TASKS_PER_NODE") or environ.get("SLURM_TASKS_PER_NODE", "")
    runs = re.findall(r"(\d+)(?:\(x(\d+)\))?", text)
    counts = [int(count) for count, times in runs for _ in range(int(times or 1))]
    host = _number(environ, "SLURM_NODEID") or 0
    return counts[host] if host < len(counts) else None


def launcher_process() -> tuple[int, dict[str, str]]:
    """Return the id and, where it can be read, the environment of what started this rank.

    That is the nearest ancestor which is not this rank too, as a wrapper script would be.
    """
    import psutil  # Slow to import.

    own, pid = detect(), os.getppid()
    with suppress(OSError, psutil.Error, UsageError):
        while True:
            theirs = detect(environ := psutil.Process(pid).environ())
            if (theirs.launcher, theirs.rank) != (own.launcher, own.rank):
                return pid, environ
            pid = psutil.Process(pid).ppid()
    return pid, {}


def enrol() -> None:
    """Tell a `--nproc` command that this process is one of its ranks."""
    if folder := os.environ.get(PID_FOLDER):
        with suppress(FileNotFoundError):  # mpiexec has put this rank on another host.
            Path(folder, f"{os.getpid()}@{socket.gethostname()}").touch()


def rank_pids(folder: str) -> list[int]:
    """Return the process ids of this host's ranks."""
    entries = (name.partition("@") for name in os.listdir(folder))
    return [int(pid) for pid, _, host in entries if host == socket.gethostname()]


def _number(environ: Mapping[str, str], name: str) -> int | None:
    text = environ.get(name, "").strip()
    if text and not (text.isascii() and text.isdigit()):
        raise UsageError(f"The environment variable {name} must be a whole number, not {text!r}.")
    return int(text) if text else None


def _port_of_step(environ: Mapping[str, str]) -> int:
    """Jobs that share a host get different ports, below those that Linux hands out."""
    job, step = (_number(environ, f"SLURM_{name}_ID") or 0 for name in ("JOB", "STEP"))
    return 15000 + (job * 10 + step) % 15000


def first_host(hosts: str) -> str | None:
    """Read the first name of a Slurm host list.

    >>> first_host("rack[2-3]-gpu[07-09,12],login1")
    'rack2-gpu07'
    """
    return re.sub(r"\[(\d+)[^\]]*\]", r"\1", hosts).partition(",")[0] or None
