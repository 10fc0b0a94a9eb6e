"""What a rank takes of its host: cores and GPUs, which are faked, and signals, which are real."""

import os
import pty
import signal
import subprocess
import sys
import time
from contextlib import contextmanager
from pathlib import Path
from types import SimpleNamespace

import pytest

import neutral_train as nt
from neutral_train.backend.devices import parse_device
from neutral_train.backend.registry import backend_of_model
from neutral_train.errors import UsageError
from neutral_train.utils import cores, launchers
from support import ROOT, environment, python_command, run
from support.ranks import SECONDS, finish, mpiexec, start, torchrun

TORCHRUN = {"RANK": "1", "WORLD_SIZE": "4", "LOCAL_RANK": "1", "LOCAL_WORLD_SIZE": "4"}
SLURM = {
    "SLURM_PROCID": "3",
    "SLURM_LOCALID": "1",
    "SLURM_NODEID": "2",
    "SLURM_STEP_NUM_TASKS": "6",
    "SLURM_STEP_TASKS_PER_NODE": "1(x2),4",
}
on_linux = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")


@pytest.fixture
def set_variables(monkeypatch):
    return lambda variables: [monkeypatch.setenv(*each) for each in variables.items()]


@on_linux
@pytest.mark.parametrize(("has_terminal", "size"), [(True, 1), (False, 4)])
def test_task_0_of_four_is_a_shell_only_if_it_has_a_terminal(has_terminal, size):
    ours, theirs = pty.openpty()
    claim = "os.open(os.ttyname(0), os.O_RDWR)" if has_terminal else "pass"
    command = python_command(f"import os; os.setsid(); {claim}; print(flush=True); input()")
    with subprocess.Popen(command, stdin=theirs, stdout=subprocess.PIPE) as task:
        task.stdout.readline()
        step = {"SLURM_PROCID": "0", "SLURM_STEP_NUM_TASKS": "4", "SLURM_PTY_PORT": "1"}
        found = launchers.detect(step | {"SLURM_TASK_PID": str(task.pid)})
        task.kill()
    os.close(ours)
    os.close(theirs)
    assert found.world_size == size


@pytest.mark.parametrize(
    ("variables", "own", "of_launcher", "expected"),
    [
        ({}, 8, 64, 8),
        (TORCHRUN, 8, 8, 2),
        (TORCHRUN, 8, 64, 8),
        (TORCHRUN, 32, 64, 16),
        (SLURM | {"SLURM_CPUS_ON_NODE": "8"}, 8, 64, 2),
        (SLURM | {"SLURM_CPUS_ON_NODE": "32"}, 8, 64, 8),
    ],
)
def test_ranks_share_the_cores_that_are_not_their_own(
    monkeypatch, set_variables, variables, own, of_launcher, expected
):
    set_variables(variables)
    monkeypatch.setattr(os, "cpu_count", lambda: 64)
    monkeypatch.setattr(cores, "_affinity", lambda pid: of_launcher if pid else own)
    monkeypatch.setattr(cores, "Path", lambda _: Path("no quota"))
    assert cores.cores_for_this_rank() == expected
    assert cores.usable_cores(4) == own // 4


@on_linux
def test_a_wrapper_script_is_not_taken_for_the_launcher():
    code = "from neutral_train.utils import launchers; print(launchers.launcher_process()[0])"
    wrapped = ["sh", "-c", '"$@"; true', "sh", *python_command(code)]
    assert int(run(wrapped, **TORCHRUN).stdout) == os.getpid()


@pytest.mark.parametrize(
    ("variables", "visible", "expected"),
    [
        (TORCHRUN, 4, 1),
        (TORCHRUN, 2, "4 ranks but only 2 GPUs"),
        (TORCHRUN, 1, "4 ranks but only 1 GPU,"),
        (TORCHRUN | {"CUDA_VISIBLE_DEVICES": "GPU-own"}, 1, 0),
        ({"RANK": "2", "WORLD_SIZE": "4", "LOCAL_RANK": "2"}, 2, "3 ranks but only 2"),
        ({"RANK": "3", "WORLD_SIZE": "4"}, 2, 1),
        (SLURM | {"SLURM_GPUS_ON_NODE": "4", "CUDA_VISIBLE_DEVICES": "0"}, 1, 0),
        (SLURM | {"SLURM_GPUS_ON_NODE": "2", "CUDA_VISIBLE_DEVICES": "0"}, 1, "4 ranks but only 2"),
    ],
)
@pytest.mark.parametrize("device", ["auto", "cuda"])
def test_each_rank_needs_a_gpu_of_its_own(set_variables, variables, visible, expected, device):
    set_variables(variables)
    assert parse_device("cpu", visible) == (False, None)
    if isinstance(expected, int):
        assert parse_device(device, visible) == (True, expected)
    else:
        with pytest.raises(UsageError, match=expected):
            parse_device(device, visible)


@pytest.mark.needs("torch")
def test_the_generators_of_every_kind_of_device_are_restored(monkeypatch):
    import torch

    arrays, restored = backend_of_model(torch.nn.Identity()).arrays, {}
    monkeypatch.setattr("neutral_train_torch.arrays._HAS_MPS", True)
    built = [("", torch.cuda), ("xpu:", torch.xpu)]
    monkeypatch.setattr("neutral_train_torch.arrays._ACCELERATORS", built)
    for number, kind in enumerate(("cuda", "xpu", "mps")):
        state = torch.tensor([number], dtype=torch.uint8)
        fakes = {
            "is_initialized": lambda: True,
            "device_count": lambda: 1,
            "get_rng_state": lambda state=state: state,
            "get_rng_state_all": lambda state=state: [state, state + 10],
            "set_rng_state": lambda to, n, kind=kind: restored.update({(kind, n): to.item()}),
        }
        for name, fake in fakes.items():
            monkeypatch.setattr(getattr(torch, kind), name, fake, raising=False)
    saved = arrays.random_state()
    assert list(saved) == ["cpu", "0", "1", "xpu:0", "xpu:1", "mps:0"]
    arrays.set_random_state(saved)
    assert restored == {("cuda", 0): 0, ("xpu", 0): 1, ("mps", 0): 2}


@pytest.mark.needs("mxnet")
@pytest.mark.parametrize("torch_has_gpus", [False, True])
def test_gluons_gpu_buckets_go_through_the_host_unless_torch_has_gpus(torch_has_gpus):
    from neutral_train_mxnet.grad_sync import MXNetGradSync

    @contextmanager
    def on_host():
        yield "on the host"

    summed, gpu = [], SimpleNamespace(device_type="gpu")
    flat = SimpleNamespace(ctx=gpu, to_dlpack_for_write=lambda: "capsule")
    ranks = SimpleNamespace(takes_dlpack=True, takes_gpu_dlpack=torch_has_gpus)
    ranks.sum = lambda buffer, purpose: summed.append(buffer)
    MXNetGradSync._sum(SimpleNamespace(_ranks=ranks), SimpleNamespace(flat=flat, on_host=on_host))
    assert summed == ["capsule" if torch_has_gpus else "on the host"]


def wait_until(condition):
    deadline = time.monotonic() + SECONDS
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)


RANK = """
import signal, sys, time, pathlib
from neutral_train.utils import launchers

def save(number, frame):
    try:
        print("saving", flush=True)
    except OSError:
        pass
    time.sleep(0.5)
    pathlib.Path(f"saved{launchers.detect().rank}").write_text(str(number))
    time.sleep(0.5)
    sys.exit(128 + number)

for number in (signal.SIGHUP, signal.SIGTERM):
    signal.signal(number, save)
launchers.enrol()
pathlib.Path(f"ready{launchers.detect().rank}").touch()
time.sleep(60)
"""


@on_linux
@pytest.mark.parametrize(
    ("engine", "number"),
    [
        ("mpi", signal.SIGHUP),
        pytest.param("torch", signal.SIGHUP, marks=pytest.mark.needs("torch")),
        pytest.param("torch", signal.SIGKILL, marks=pytest.mark.needs("torch")),
    ],
)
def test_the_ranks_save_when_the_command_loses_its_terminal_or_is_killed(engine, number):
    Path("rank.py").write_text(RANK)
    launcher = torchrun() if engine == "torch" else mpiexec(with_torch=True)
    code = f"""
        import sys
        from neutral_train.cli.relaunch import supervise
        sys.exit(supervise(sys.argv[1:], {engine == "mpi"}))
    """
    ours, theirs = pty.openpty()
    streams = {"stdin": subprocess.DEVNULL, "stdout": theirs, "stderr": theirs}
    command = python_command(code, *launcher, "rank.py")
    with subprocess.Popen(command, env=environment(TMPDIR=os.getcwd()), **streams) as process:
        os.close(theirs)
        wait_until(lambda: len(list(Path().glob("ready?"))) == 2)
        if number == signal.SIGHUP:
            os.close(ours)
        process.send_signal(number)

    def saved():
        return [path.read_text() for path in Path().glob("saved?")]

    if number == signal.SIGHUP:
        assert (process.returncode, saved()) == (129, ["1", "1"])
    else:
        wait_until(lambda: saved() == ["15", "15"])
        os.close(ours)


@pytest.mark.slow
@pytest.mark.parametrize("number", [signal.SIGUSR1, signal.SIGTERM], ids=["USR1", "TERM"])
def test_a_signal_to_nproc_saves_before_the_command_ends(kit, number):
    command = [sys.executable, "-m", "neutral_train", "train", ROOT / "examples/digits.yaml"]
    command += ["--nproc=2", f"--backend={kit.name}", "--work-dir=run", "trainer.max_epochs=9999"]
    loopback = {"HYDRA_LAUNCHER": "fork", "HYDRA_IFACE": "lo"}
    engine = "torch" if kit.name == "torch" else "mpi"
    command.append("trainer.checkpoint_period=0")
    process = start(command, subprocess.PIPE, NEUTRAL_TRAIN_ENGINE=engine, **loopback)
    log = Path("run/log_rank0.txt")
    try:
        wait_until(lambda: log.exists() and "Epoch" in log.read_text())
    finally:
        process.send_signal(number)
    status, output = finish(process)
    assert status == 128 + number, output
    assert f"Stopped after {nt.read_checkpoint('run').num_iters_completed} iterations" in output
