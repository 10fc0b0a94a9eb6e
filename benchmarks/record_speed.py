"""Times the record of an experiment, for data sets of a million samples and ten million."""

import argparse
import tempfile
import time
from functools import partial

import numpy as np
import torch

import neutral_train as nt


class Images:
    """Makes each 3 x 224 x 224 sample when it is asked for, with a random flip."""

    def __init__(self, length: int) -> None:
        self.paths = [f"{n}.jpg" for n in range(length)]

    def __len__(self) -> int:
        return len(self.paths)

    def __getitem__(self, index: int) -> tuple[np.ndarray, int]:
        image = np.random.default_rng(index).random((3, 224, 224), np.float32)
        return image[..., :: np.random.choice([-1, 1])], index % 10


def in_arrays(length: int, width: int) -> nt.data.ArrayDataset:
    return nt.data.ArrayDataset(np.ones((length, width), "float32"), np.arange(length) % 10)


def seconds_for(dataset: object) -> float:
    loader = nt.data.Loader(dataset, 32, shuffle=True)
    model = torch.nn.Sequential(*(torch.nn.Linear(8, 8) for _ in range(100)))
    with tempfile.TemporaryDirectory() as folder:
        trainer = nt.Trainer(model, nt.optim.SGD(0.1), None, loader, max_epochs=1, work_dir=folder)
        started = time.perf_counter()
        trainer.load_checkpoint(auto_resume=True)  # In an empty folder it only takes the record.
        return time.perf_counter() - started


if __name__ == "__main__":
    argparse.ArgumentParser(description=__doc__).parse_args()
    kinds = {"arrays of 64 floats": partial(in_arrays, width=64), "images": Images}
    kinds["a list of pairs"] = lambda length: [(np.ones(8), 0)] * length
    for name, make in kinds.items():
        times = [seconds_for(make(length)) for length in (10**6, 10**7)]
        print(f"{name}: {times[0]:.2f} s, and {times[1]:.2f} s for ten times as many")
