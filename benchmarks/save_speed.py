"""Time and extra memory to save and load a 400 MB model, against PyTorch's own. Linux only."""

import argparse
import os
import re
import statistics
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import neutral_train_mxnet  # noqa: F401

# isort: split
import mxnet as mx
import torch

import neutral_train as nt

WIDTH, DEPTH = 2000, 25  # 100 million float32 values.
MODEL_BYTES = 4 * WIDTH * WIDTH * DEPTH


def memory(field: str) -> int:
    found = re.search(rf"{field}:\s+(\d+) kB", Path("/proc/self/status").read_text())
    return 1024 * int(found[1]) if found else 0


def measure(work: Callable[[], None]) -> tuple[float, float]:
    """Return the seconds, and the peak of extra memory in copies of the model."""
    os.sync()
    Path("/proc/self/clear_refs").write_text("5")  # Resets the peak.
    before, started = memory("VmRSS"), time.perf_counter()
    work()
    return time.perf_counter() - started, (memory("VmHWM") - before) / MODEL_BYTES


def candidates_in(folder: str) -> dict[str, Callable[[], None]]:
    module = torch.nn.Sequential(*(torch.nn.Linear(WIDTH, WIDTH, False) for _ in range(DEPTH)))
    net = mx.gluon.nn.HybridSequential()
    net.add(*(mx.gluon.nn.Dense(WIDTH, in_units=WIDTH, use_bias=False) for _ in range(DEPTH)))
    net.initialize()
    mx.nd.waitall()

    def torch_save() -> None:
        with open(f"{folder}/model.pth", "wb") as file:
            torch.save(module.state_dict(), file)
            file.flush()
            os.fsync(file.fileno())

    def torch_load() -> None:
        module.load_state_dict(torch.load(f"{folder}/model.pth"))

    def ours(model: object, name: str) -> dict[str, Callable[[], None]]:
        options = {"max_iters": 1, "work_dir": f"{folder}/{name}"}
        trainer = nt.Trainer(model, nt.optim.SGD(0.1), None, [None], **options)
        return {
            f"save {name}": lambda: trainer.save_checkpoint("model.safetensors"),
            f"load {name}": lambda: trainer.load_checkpoint(f"{folder}/{name}"),
        }

    plain = {"save plain": torch_save, "load plain": torch_load}
    return plain | ours(module, "PyTorch") | ours(net, "Gluon")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=9)
    rounds = parser.parse_args().rounds
    with tempfile.TemporaryDirectory(dir=".") as scratch:
        candidates = candidates_in(scratch)
        results = [
            {name: measure(work) for name, work in candidates.items()} for _ in range(rounds)
        ]
    for name in sorted(candidates):
        ratios = [each[name][0] / each[f"{name[:4]} plain"][0] for each in results]
        print(
            f"{name:14}{statistics.median(each[name][0] for each in results):.2f} s, "
            f"ratio {statistics.median(ratios):.2f} ({min(ratios):.2f} to {max(ratios):.2f}), "
            f"extra memory {max(each[name][1] for each in results):.2f} copies"
        )
