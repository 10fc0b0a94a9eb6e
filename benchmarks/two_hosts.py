"""Train across two hosts, and compare the throughput with one rank's. Each rank has one thread.

The hosts are network namespaces that this script makes and removes, so it needs root and `ip`.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack, contextmanager
from pathlib import Path

import numpy as np

import neutral_train as nt
from neutral_train.backend.registry import get_backend

BATCH_SIZE, WARM_ITERS, TIMED_ITERS = 64, 5, 30
ADDRESSES = ("10.77.0.1", "10.77.0.2")


class Stopwatch(nt.HookBase):
    def before_iter(self):
        if self.trainer.cur_iter == WARM_ITERS:
            self.started = time.perf_counter()

    def after_iter(self):
        self.seconds = time.perf_counter() - getattr(self, "started", 0)


def train(backend, folder):
    nt.set_random_seed(0)
    model = get_backend(backend).builtin_model("cnn")(
        (3, 32, 32), 10, hidden=64, dropout=0.0, width=64
    )
    images = np.random.rand(1024, 3, 32, 32).astype("float32")
    loader = nt.data.Loader(nt.data.ArrayDataset(images, np.arange(1024) % 10), BATCH_SIZE, True)
    settings = {"max_iters": WARM_ITERS + TIMED_ITERS, "checkpoint_period": 0, "work_dir": folder}
    optimizer = nt.optim.SGD(0.01, momentum=0.9)
    trainer = nt.Trainer(model, optimizer, None, loader, loss_fn="cross_entropy", **settings)
    trainer.register_hook(stopwatch := Stopwatch())
    trainer.train()
    if nt.is_main_process():
        speed = nt.get_world_size() * BATCH_SIZE * TIMED_ITERS / stopwatch.seconds
        Path(folder, "speed.json").write_text(json.dumps(speed))


def ip(*words):
    subprocess.run(["ip", *words], check=True)


@contextmanager
def two_hosts():
    hosts = [f"nt{os.getpid()}{letter}" for letter in "ab"]
    with ExitStack() as undo:
        for host in hosts:
            ip("netns", "add", host)
            undo.callback(ip, "netns", "delete", host)
        ends = [("name", "eth0", "netns", host) for host in hosts]
        ip("link", "add", *ends[0], "type", "veth", "peer", *ends[1])
        for host, address in zip(hosts, ADDRESSES, strict=True):
            ip("-n", host, "address", "add", f"{address}/24", "dev", "eth0")
            for interface in ("lo", "eth0"):
                ip("-n", host, "link", "set", interface, "up")
        yield hosts


def images_a_second(backend, hosts, together):
    """Without `together`, each host trains a model of its own: the most that two could do."""
    settings = os.environ | {"OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "eth0"}
    cores = sorted(os.sched_getaffinity(0))
    with tempfile.TemporaryDirectory() as root:
        processes = []
        for rank, host in enumerate(hosts):
            command = ["ip", "netns", "exec", host, "taskset", "-c", str(cores[rank])]
            command.append(sys.executable)
            if together:
                command += ["-m", "torch.distributed.run", "--nnodes=2", f"--node-rank={rank}"]
                command += [f"--master-addr={ADDRESSES[0]}", "--master-port=29500", "--"]
            command += [__file__, "--backends", backend, "--train-in", f"{root}/{rank}"]
            with open(f"{root}/{rank}.txt", "w") as log:
                processes.append(subprocess.Popen(command, env=settings, stdout=log, stderr=log))
        if any([process.wait() for process in processes]):  # noqa: C419  # Wait for each.
            sys.exit("".join(path.read_text() for path in Path(root).glob("*.txt")))
        return sum(json.loads(path.read_text()) for path in Path(root).glob("*/speed.json"))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--backends", nargs="+", default=["torch", "mxnet"])
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--train-in", help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.train_in:
        train(args.backends[0], args.train_in)
        return
    with two_hosts() as hosts:
        for backend in args.backends:
            cases = [(hosts[:1], False), (hosts, True), (hosts, False)]
            rounds = [[images_a_second(backend, *c) for c in cases] for _ in range(args.rounds)]
            alone = statistics.median(each[0] for each in rounds)
            print(f"{backend}: one rank, {alone:.0f} images a second")
            for column, label in ((1, "two ranks"), (2, "two unconnected runs")):
                ratios = [each[column] / each[0] for each in rounds]
                spread = f"{min(ratios):.2f} to {max(ratios):.2f}"
                print(f"  {label}: {statistics.median(ratios):.2f} times ({spread})", flush=True)


if __name__ == "__main__":
    main()
