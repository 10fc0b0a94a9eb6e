"""Whether a step gets slower, or the process larger, between 10,000 and 100,000 steps. Linux only.

A shared machine's speed drifts, so each stretch is timed against a bare PyTorch loop beside it.
"""

import argparse
import os
import statistics
import time
import warnings

import torch
from rounds import TimedBatches, in_an_empty_folder
from step_torch import bare_loop, mlp
from torch.optim.lr_scheduler import ConstantLR

import neutral_train as nt
from neutral_train.utils.process_memory import resident

STRETCH, NUM_STRETCHES = 250, 20  # The last 5,000 steps before each mark.
SGD = {"lr": 0.01, "momentum": 0.9}
MARKS = (10_000, 100_000)


class Watch(nt.HookBase):
    def __init__(self):
        self.ratios, self.memory = {mark: [] for mark in MARKS}, {}
        self._model, self._started = mlp(), time.perf_counter()

    def after_iter(self):
        done = self.trainer.cur_iter + 1
        if done % STRETCH:
            return
        own = (time.perf_counter() - self._started) / STRETCH
        for mark in MARKS:
            if 0 <= mark - done < STRETCH * NUM_STRETCHES:
                batches = TimedBatches(data, STRETCH, 5)
                optimizer = torch.optim.SGD(self._model.parameters(), **SGD)
                bare_loop(self._model, optimizer, ConstantLR(optimizer, 1), batches)()
                self.ratios[mark].append(own / batches.seconds_a_step)
                self.memory[mark] = resident()
        self._started = time.perf_counter()


def gluon_parts():
    os.environ["OMP_NUM_THREADS"] = "1"  # MXNet reads it once, on import.
    import neutral_train_mxnet  # noqa: F401

    # isort: split
    from mxnet import gluon, init, nd

    net = gluon.nn.HybridSequential()
    net.add(gluon.nn.Dense(128, "relu"), gluon.nn.Dense(128, "relu"), gluon.nn.Dense(10))
    net.initialize(init.Xavier())
    return net, [tuple(nd.array(each.numpy()) for each in batch) for batch in data]


parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--backend", choices=["torch", "mxnet"], default="torch")
on_gluon = parser.parse_args().backend == "mxnet"
torch.set_num_threads(1)
torch.manual_seed(0)
torch.set_flush_denormal(True)  # The momentum of a dead unit decays into numbers that are slow.
warnings.filterwarnings("ignore", "The value of the smallest subnormal")  # NumPy sees the flush.
data = [(torch.randn(32, 64), torch.randint(10, (32,))) for _ in range(2000)]
model, batches = gluon_parts() if on_gluon else (mlp(), data)
with in_an_empty_folder():
    options = {
        "max_epochs": MARKS[-1] // len(data),
        "loss_fn": "cross_entropy",
        "compile": on_gluon,
    }
    trainer, watch = nt.Trainer(model, nt.optim.SGD(**SGD), None, batches, **options), Watch()
    trainer.register_hook(watch)
    trainer.train()
print("| Steps | Ratio | Quartiles | Memory |\n|---|---|---|---|")
for mark in MARKS:
    low, middle, high = statistics.quantiles(watch.ratios[mark], method="inclusive")
    megabytes = watch.memory[mark] / 2**20
    print(f"| {mark:,} | {middle:.2f} | {low:.2f} to {high:.2f} | {megabytes:.1f} MB |")
