"""Whole jobs, from the launcher's start to its exit."""

import re
import socket
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest

import neutral_train as nt
from neutral_train.utils.launchers import detect
from support import ROOT, full_run
from support.ranks import finish, free_port, launch, mpiexec, start, torchrun

SLURM = {"SLURM_PROCID": "3", "SLURM_NTASKS": "8", "SLURM_LOCALID": "1", "SLURM_JOB_ID": "7"}
PTY = {"SLURM_PTY_PORT": "1", "SLURM_JOB_NAME": "bash"}
OPEN_MPI = {
    f"OMPI_COMM_WORLD_{k}": v for k, v in {"RANK": "2", "SIZE": "4", "LOCAL_RANK": "0"}.items()
}


@pytest.mark.parametrize(
    ("variables", "expected"),
    [
        ({}, (None, 0, 0, 1)),
        ({"RANK": "1", "WORLD_SIZE": "2", "LOCAL_RANK": "0"} | SLURM, ("torchrun", 1, 0, 2)),
        (OPEN_MPI | SLURM, ("mpiexec", 2, 0, 4)),
        ({"PMI_RANK": "1", "PMI_SIZE": "2", "MPI_LOCALRANKID": "1"} | SLURM, ("mpiexec", 1, 1, 2)),
        (SLURM, ("slurm", 3, 1, 8)),
        (SLURM | {"PMI_RANK": "3", "PMI_SIZE": "8"}, ("slurm", 3, 1, 8)),
        (SLURM | {"ENVIRONMENT": "BATCH", "SLURM_STEP_NUM_TASKS": "4"}, ("slurm", 3, 1, 4)),
        (SLURM | {"ENVIRONMENT": "BATCH"}, (None, 0, 0, 1)),
        (SLURM | PTY | {"SLURM_STEP_NUM_TASKS": "4"}, ("slurm", 3, 1, 4)),
        (SLURM | PTY | {"SLURM_STEP_NUM_TASKS": "1", "SLURM_PROCID": "0"}, (None, 0, 0, 1)),
        (SLURM | {"NEUTRAL_TRAIN_DISTRIBUTED": "0"}, (None, 0, 0, 1)),
    ],
)
def test_the_launcher_is_recognised(variables, expected):
    found = detect(variables)
    assert (found.launcher, found.rank, found.local_rank, found.world_size) == expected


@pytest.mark.parametrize(
    ("variables", "message"),
    [
        ({"RANK": "2"}, "RANK is 2 and WORLD_SIZE is 2"),
        ({"RANK": "first"}, "RANK must be a whole number"),
        ({"NEUTRAL_TRAIN_TIMEOUT": "1h"}, "must be a number of seconds"),
        ({"NEUTRAL_TRAIN_ENGINE": "tocrh"}, "Did you mean 'torch'"),
        pytest.param({}, "set MASTER_ADDR", marks=pytest.mark.needs("torch")),
    ],
)
def test_a_faulty_environment_is_named(monkeypatch, variables, message):
    for name, value in ({"RANK": "1", "WORLD_SIZE": "2"} | variables).items():
        monkeypatch.setenv(name, value)
    with pytest.raises(nt.errors.UsageError, match=message):
        nt.init_distributed()


def script(code):
    Path("script.py").write_text(textwrap.dedent(code))
    return "script.py"


@pytest.mark.needs("torch")
def test_ranks_from_an_interactive_allocation_connect_and_share_its_cores():
    file = script("""
        import torch, neutral_train as nt
        torch.set_num_threads(4)
        nt.init_distributed()
        print("threads", nt.all_gather(torch.get_num_threads()))
    """)
    job = PTY | {"SLURM_STEP_NUM_TASKS": "2", "SLURM_STEP_TASKS_PER_NODE": "2"}
    job |= {"SLURM_CPUS_ON_NODE": "2", "OMP_NUM_THREADS": None, "MASTER_PORT": str(free_port())}
    command = [sys.executable, file]
    processes = [start(command, subprocess.PIPE, SLURM_PROCID=n, **job) for n in "01"]
    (_, printed), _ = map(finish, processes)
    assert "threads [1, 1]" in printed


@pytest.mark.needs("torch")
def test_slurm_ranks_get_past_a_busy_port_and_only_rank_0_prints():
    file = script("""
        import neutral_train as nt
        place = nt.init_distributed(auto=True)
        print(place, nt.all_gather(nt.get_rank()))
    """)
    with socket.create_server(("127.0.0.1", 0)) as silent:
        job = {"SLURM_NTASKS": "2", "SLURM_NODELIST": "127.0.0.[1-2]"}
        job["MASTER_PORT"] = str(silent.getsockname()[1])
        processes = [
            start([sys.executable, file], subprocess.PIPE, SLURM_PROCID=n, SLURM_LOCALID=n, **job)
            for n in "01"
        ]
        (first, printed), (second, quiet) = map(finish, processes)
    assert (first, second) == (0, 0), printed + quiet
    assert "(0, 0, 2) [0, 1]" in printed and "[0, 1]" not in quiet


TRAIN = """
    import os, signal, sys, time
    backend, fault, work_dir = sys.argv[1:]
    import neutral_train as nt
    from support import full_run, hook, kit_for

    def strike(trainer):
        is_first_attempt = not os.path.exists("struck")
        if nt.get_rank() == 1 and trainer.cur_iter == 4 and is_first_attempt and fault != "none":
            open("struck", "w").close()
            if fault == "stick":
                time.sleep(600)
            os.kill(os.getpid(), signal.SIGKILL)

    def lose_patience(trainer):
        if trainer.cur_iter == 4:
            nt.init_distributed(timeout=3)

    trainer = full_run.build(kit_for(backend), work_dir, seed=1)
    trainer.register_hook(hook(after_backward=strike))
    if fault == "stick":
        trainer.register_hook(hook(before_iter=lose_patience))
    trainer.train(auto_resume="PMI_RANK" in os.environ)
"""


def train_whole(kit):
    full_run.build(kit, "whole", seed=1).train()


def test_killing_one_rank_and_restarting_ends_on_the_uninterrupted_bits(ranks, request):
    ranks.run(train_whole)
    arguments = [script(TRAIN), ranks.backend, "kill", "killed"]
    if "torchrun" in request.node.name:  # It resumes although the script asks for a fresh start.
        status, output = launch([*torchrun(2, "--max-restarts=1"), *arguments])
    else:
        assert launch([*mpiexec(), *arguments])[0] != 0
        status, output = launch([*mpiexec(), *arguments])
    assert status == 0 and "epoch_0.safetensors at iteration 3" in output, output
    full_run.assert_same_outcome("killed", "whole")


WAITED = r"Rank 0 waited \d s for rank 1 at the losses of iteration 4"


@pytest.mark.needs("mxnet")
def test_under_mpiexec_a_stuck_rank_ends_the_job_and_the_wait_is_named():
    status, output = launch([*mpiexec(), script(TRAIN), "mxnet", "stick", "work_dir"])
    assert status != 0 and re.search(WAITED, output), output


@pytest.mark.needs("torch")
@pytest.mark.parametrize(
    ("fault", "message"),
    [("kill", "Rank 0 lost rank 1 at the losses of iteration 4"), ("stick", WAITED)],
    ids=["dead", "stuck"],
)
def test_a_dead_or_stuck_rank_ends_the_others_with_no_launcher_to_do_it(fault, message):
    job = {"WORLD_SIZE": "2", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port())}
    command = [sys.executable, script(TRAIN), "torch", fault, "work_dir"]
    first, second = (start(command, subprocess.PIPE, RANK=rank, **job) for rank in "01")
    try:
        status, output = finish(first)
    finally:
        second.kill()
        second.communicate()
    assert status == 1 and re.search(message, output), output


@pytest.mark.parametrize("engine", [pytest.param("torch", marks=pytest.mark.needs("torch")), "mpi"])
def test_under_mpiexec_a_rank_that_has_ended_is_not_waited_for(engine):
    file = script("""
        import neutral_train as nt
        rank, _, size = nt.init_distributed()
        print("sum", sum(nt.all_gather(rank + 1)))
        if rank == 0:
            nt.barrier()
    """)
    status, output = launch([*mpiexec(with_torch=engine == "torch"), file])
    assert status != 0 and output.count("sum 3") == 1
    assert "at barrier()" in output, output


@pytest.mark.needs("torch")
@pytest.mark.slow
def test_nproc_hands_over_to_the_launcher():
    command = [sys.executable, "-m", "neutral_train", "train", ROOT / "examples/digits.yaml"]
    status, output = launch([*command, "--nproc", 2, "trainer.max_epochs=1", "--backend=torch"])
    assert status == 0, output
    assert output.count("in 2 processes") == output.count("Held-out accuracy") == 1
    assert Path("work_dir/digits-torch/log_rank1.txt").is_file()
