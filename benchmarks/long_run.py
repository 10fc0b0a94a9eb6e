"""Whether a step gets slower, or the process larger, between 10,000 and 100,000 steps. Linux only.

A shared machine's speed drifts, so each stretch is timed against a bare loop that runs beside it.
"""

import statistics
import time

import torch
from rounds import TimedBatches, in_an_empty_folder
from step_torch import SGD, bare_loop, mlp

import neutral_train as nt
from neutral_train._process_memory import resident

STRETCH, NUM_STRETCHES = 250, 20  # The last 5,000 steps before each mark.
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
                bare_loop(self._model, batches)
                self.ratios[mark].append(own / batches.seconds_a_step)
                self.memory[mark] = resident()
        self._started = time.perf_counter()


torch.set_num_threads(1)
torch.manual_seed(0)
torch.set_flush_denormal(True)  # The momentum of a dead unit decays into numbers that are slow.
data = [(torch.randn(32, 64), torch.randint(10, (32,))) for _ in range(2000)]
with in_an_empty_folder():
    options = {"max_epochs": MARKS[-1] // len(data), "loss_fn": "cross_entropy"}
    trainer, watch = nt.Trainer(mlp(), nt.optim.SGD(**SGD), None, data, **options), Watch()
    trainer.register_hook(watch)
    trainer.train()
print("| Steps | Ratio | Quartiles | Memory |\n|---|---|---|---|")
for mark in MARKS:
    low, middle, high = statistics.quantiles(watch.ratios[mark], method="inclusive")
    megabytes = watch.memory[mark] / 2**20
    print(f"| {mark:,} | {middle:.2f} | {low:.2f} to {high:.2f} | {megabytes:.1f} MB |")
