"""Real ranks under a real launcher. They stay up and run one test's function after another."""

import atexit
import importlib.util
import os
import random
import runpy
import shutil
import signal
import socket
import subprocess
import sys
import sysconfig
import tempfile
import traceback
import venv
from contextlib import suppress
from functools import cache
from multiprocessing.connection import Client, Listener
from pathlib import Path
from typing import NamedTuple

import neutral_train as nt
from support import environment, forget_the_seed, kit_for

SECONDS = int(os.environ.get("RANKS_TIMEOUT", 90))
MPIEXEC = shutil.which("mpiexec", path=sysconfig.get_path("scripts")) or "mpiexec"


def free_port():
    """Below the range that outgoing connections take theirs from, so that it stays free."""
    while True:
        port = random.SystemRandom().randrange(20_000, 32_000)
        with socket.socket() as probe, suppress(OSError):
            probe.bind(("127.0.0.1", port))
            return port


def torchrun(count=2, *options):
    where = ["--master-addr=127.0.0.1", f"--master-port={free_port()}"]
    launcher = [sys.executable, "-m", "torch.distributed.run"]
    return [*launcher, f"--nproc-per-node={count}", *where, *options]


@cache
def python_without_torch():
    """A virtual environment that links to all of this one's packages but PyTorch."""
    root = Path(tempfile.mkdtemp())
    atexit.register(shutil.rmtree, root)
    venv.create(root, symlinks=True)
    packages = Path(sysconfig.get_path("purelib"))
    # `lib` is where the mpich package keeps its libraries.
    for folder in (packages, Path(sys.prefix, "lib")):
        for entry in folder.iterdir():
            link = root / entry.relative_to(sys.prefix)
            if not entry.name.startswith(("torch", "functorch")) and not link.exists():
                link.symlink_to(entry)
    return root / "bin/python"


def mpiexec(count=2, with_torch=False):
    on_loopback = ["-launcher", "fork", "-hosts", "127.0.0.1", "-iface", "lo"]
    return [
        MPIEXEC,
        *on_loopback,
        "-n",
        str(count),
        sys.executable if with_torch else python_without_torch(),
    ]


def start(command, output, **changes):
    settings = environment(**{"OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo"} | changes)
    streams = {"stdin": subprocess.DEVNULL, "stdout": output, "stderr": subprocess.STDOUT}
    return subprocess.Popen(list(map(str, command)), env=settings, text=True, **streams)


def finish(process, seconds=SECONDS):
    """Return the status and the output. A launcher that is terminated ends its ranks."""
    try:
        output, _ = process.communicate(timeout=seconds)
    except subprocess.TimeoutExpired:
        process.terminate()
        raise AssertionError(f"It hung:\n{process.communicate(timeout=60)[0]}") from None
    return process.returncode, output


def launch(command, **changes):
    return finish(start(command, subprocess.PIPE, **changes))


class Failure(NamedTuple):
    kind: str
    message: str
    trace: str


class Pool:
    def __init__(self, launcher, count):
        self._folder = tempfile.TemporaryDirectory()
        address, self._log = f"{self._folder.name}/pool", Path(self._folder.name, "output")
        command = {"torchrun": torchrun, "mpiexec": mpiexec}[launcher](count)
        with Listener(address) as listener, self._log.open("w") as output:
            self._process = start([*command, "-m", "support.ranks", address, launcher], output)
            listener._listener._socket.settimeout(SECONDS)
            pipes = [listener.accept() for _ in range(count)]
        self._pipes = sorted(pipes, key=lambda pipe: pipe.recv()[0])
        self._pids = [pipe.recv() for pipe in self._pipes]
        self.is_usable = True

    def outcomes(self, function, *arguments):
        """Return what `function(kit, *arguments)` gives on each rank, or a Failure."""
        self.is_usable = False
        for pipe in self._pipes:
            pipe.send((os.getcwd(), function.__code__.co_filename, function.__name__, arguments))
        assert all(pipe.poll(SECONDS) for pipe in self._pipes), self._log.read_text()[-4000:]
        outcomes = [pipe.recv() for pipe in self._pipes]
        self.is_usable = True
        return [Failure(*value) if failed else value for failed, value in outcomes]

    def close(self):
        for pipe, pid in zip(self._pipes, self._pids, strict=True):
            pipe.close()
            if not self.is_usable:
                os.kill(pid, signal.SIGKILL)
        self._process.wait(SECONDS)
        self._folder.cleanup()


class Ranks(NamedTuple):
    pool: Pool
    backend: str

    @property
    def kit(self):
        return kit_for(self.backend)

    def outcomes(self, function, *arguments):
        return self.pool.outcomes(function, self.backend, *arguments)

    def run(self, function, *arguments):
        outcomes = self.outcomes(function, *arguments)
        traces = [each.trace for each in outcomes if isinstance(each, Failure)]
        assert not traces, "\n".join(traces)
        return outcomes


def serve(address, launcher):
    assert (importlib.util.find_spec("torch") is None) == (launcher == "mpiexec")
    functions_of = cache(runpy.run_path)
    with Client(address) as pipe:
        pipe.send([nt.get_rank()])
        pipe.send(os.getpid())
        while True:
            try:
                folder, file, name, (backend, *arguments) = pipe.recv()
            except EOFError:
                return
            os.chdir(folder)
            forget_the_seed()
            try:
                pipe.send((False, functions_of(file)[name](kit_for(backend), *arguments)))
            except (Exception, SystemExit) as error:
                pipe.send((True, (type(error).__name__, str(error), traceback.format_exc())))


if __name__ == "__main__":
    serve(*sys.argv[1:])
