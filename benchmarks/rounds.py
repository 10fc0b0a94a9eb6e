"""Interleaved rounds, so that a change in the machine's speed meets every contender alike."""

import os
import statistics
import tempfile
import time
from contextlib import contextmanager, redirect_stderr, redirect_stdout
from functools import partial


class TimedBatches:
    """One pass that times itself, leaving out a trainer's start, first steps and end."""

    def __init__(self, batches, steps, warmup):
        self._batches, self._steps, self._warmup = batches, steps, warmup
        self.seconds_a_step = None

    def __len__(self):
        return self._warmup + self._steps + 1

    def __iter__(self):
        for n in range(len(self)):
            if n == self._warmup:
                started = self.clock()
            elif n == len(self) - 1:
                self.seconds_a_step = (self.clock() - started) / self._steps
            yield self._batches[n % len(self._batches)]

    def clock(self):
        return time.perf_counter()


@contextmanager
def in_an_empty_folder():
    """What is printed goes to a file there."""
    before = os.getcwd()
    with tempfile.TemporaryDirectory() as folder, open(f"{folder}/console.txt", "w") as console:
        os.chdir(folder)
        try:
            with redirect_stdout(console), redirect_stderr(console):
                yield
        finally:
            os.chdir(before)


def run_rounds(contenders, new_batches, rounds):
    """Each contender trains on the batches that it is given."""

    def timed(train):
        train(batches := new_batches())
        return batches.seconds_a_step

    return interleaved({name: partial(timed, each) for name, each in contenders.items()}, rounds)


def time_whole_calls(contenders, steps, rounds, wait=lambda: None):
    """Each contender builds a run, and returns the function that trains it. That call is timed.

    `wait` returns when queued work is done. A first round warms up, and does not count.
    """

    def timed(build):
        train = build()
        wait()
        started = time.perf_counter()
        train()
        wait()
        return (time.perf_counter() - started) / steps

    seconds = interleaved({n: partial(timed, each) for n, each in contenders.items()}, rounds + 1)
    return {name: each[1:] for name, each in seconds.items()}


def interleaved(measures, rounds):
    seconds = {name: [] for name in measures}
    for number in range(rounds):
        for name in list(measures)[:: -1 if number % 2 else 1]:
            with in_an_empty_folder():
                seconds[name].append(measures[name]())
    return seconds


def print_ratios(seconds, base):
    """Ratios are taken within each round. The spread is that of their middle half."""
    print("| | Time | Ratio | Quartiles |\n|---|---|---|---|")
    for name, own in seconds.items():
        ratios = [ours / theirs for ours, theirs in zip(own, seconds[base], strict=True)]
        low, middle, high = statistics.quantiles(ratios, method="inclusive")
        step = 1000 * statistics.median(own)
        print(f"| {name} | {step:.4g} ms | {middle:.2f} | {low:.2f} to {high:.2f} |")
