"""Kills training with SIGKILL at random moments, and checks that every run still ends the same.

Each run is started again until it finishes. Its last and best checkpoints must then hold an
uninterrupted run's bits, and each metric must appear once in each log. Runs are forked from a
parent that has only imported the framework, so the kills land in training and resuming.
"""

import argparse
import os
import random
import signal
import sys
import tempfile
import time
import traceback
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))

from support import full_run, kit_for

NUM_ITERS = 60
LOADERS = ("neutral", "workers", "native")


def start(kit: object, work_dir: str, loader: str) -> int:
    pid = os.fork()
    if pid:
        return pid
    try:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        options = {"max_iters": NUM_ITERS, "checkpoint_period": 4, "max_num_checkpoints": 2}
        full_run.build(kit, work_dir, loader, native=loader == "native", **options).train()
    except BaseException:
        traceback.print_exc()
        os._exit(1)
    os._exit(0)


def was_killed(pid: int, after_seconds: float | None) -> bool:
    if after_seconds is not None:
        time.sleep(after_seconds)
        os.kill(pid, signal.SIGKILL)  # Not yet waited for, so the id is still this child's.
    status = os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
    if status not in (0, -signal.SIGKILL):
        raise SystemExit(f"A run failed with status {status}.")
    return status != 0


def import_only(backend: str) -> object:
    import tensorboardX  # noqa: F401

    if backend == "torch":
        import torch._dynamo  # noqa: F401  # An optimizer would import it in every run.
    return kit_for(backend)


def soak(backend: str, wanted_kills: int, generator: random.Random, folder: str) -> str:
    kit, seconds = import_only(backend), {}
    for loader in LOADERS:
        started = time.monotonic()
        was_killed(start(kit, f"{folder}/{loader}", loader), None)
        seconds[loader] = time.monotonic() - started
    kills = runs = in_a_write = 0
    while kills < wanted_kills:
        work_dir, loader = f"{folder}/run{runs}", LOADERS[runs % len(LOADERS)]
        while True:
            delay = generator.uniform(0, seconds[loader]) if kills < wanted_kills else None
            if not was_killed(start(kit, work_dir, loader), delay):
                break
            kills += 1
            in_a_write += any(Path(work_dir).rglob("*.nt-partial"))
        full_run.assert_same_outcome(work_dir, f"{folder}/{loader}", f"iter_{NUM_ITERS - 1}")
        runs += 1
    return f"{backend}: {kills} kills ({in_a_write} inside a file write), all {runs} runs identical"


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--backend", required=True, choices=["torch", "mxnet"])
    parser.add_argument("--kills", type=int, default=100)
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    os.environ["OMP_NUM_THREADS"] = "1"  # OpenMP's threads do not survive a fork.
    with tempfile.TemporaryDirectory() as scratch:
        print(soak(args.backend, args.kills, random.Random(args.seed), scratch))
