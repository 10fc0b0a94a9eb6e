"""A three-epoch run with everything that a resume must get right, and ways to compare two."""

import random
import re
from pathlib import Path

import numpy as np
from safetensors.numpy import load_file

import neutral_train as nt
from support import assert_same_bits, jsonl_points, tensorboard_points

TIMES = ("iter_time", "data_time")
UPDATES = [1, 3, 4, 6, 8, 9, 11, 13, 14]  # The iterations that end a window.


class Augmented:
    def __init__(self, kit):
        self.inputs, self.targets = kit.data(19)

    def __len__(self):
        return 19

    def __getitem__(self, index):
        noise = np.random.randn(4) / 4 + random.random() / 4
        return (self.inputs[index] + noise).astype("float32"), self.targets[index]


def build(kit, work_dir, loader="neutral", native=False, **options):
    """Shuffling, augmentation, dropout, BatchNorm, warmup, AMP, accumulation and EMA."""
    nt.set_random_seed(1)
    model, dataset = kit.mlp(norm=True, dropout=0.3), Augmented(kit)
    if loader == "native":
        loader = kit.native_loader(dataset, 4, shuffle=True)
    elif loader in ("neutral", "workers"):
        loader = nt.data.Loader(dataset, 4, shuffle=True, workers=2 * (loader == "workers"))
    optimizer = kit.native_adam(model, 0.01) if native else nt.optim.AdamW(0.01)
    schedule = kit.native_step_schedule(optimizer, 2, 0.7) if native else nt.schedules.Cosine(9)
    settings = {"by_epoch": False, "warmup_t": 4, "accumulate": 2, "clip_grad_norm": 1.0}
    settings |= {"enable_amp": True, "amp_dtype": "float16", "loss_fn": "mse", "log_period": 2}
    settings |= {"max_iters": 0, "max_epochs": 0 if "max_iters" in options else 3} | options
    trainer = nt.Trainer(model, optimizer, schedule, loader, work_dir=work_dir, **settings)
    period = 1 if trainer.train_by_epoch else 3
    trainer.register_hooks(
        [
            nt.EMAHook(0.8),
            nt.EvalHook(period, lambda: nt.evaluate(model, kit.batches(), "mse")),
            nt.BestCheckpointHook("mse", "min"),
        ]
    )
    return trainer


def without_times(points):
    return {name: values for name, values in points.items() if name not in TIMES}


def progress_lines(work_dir):
    text = Path(work_dir, "log_rank0.txt").read_text()
    return re.findall(r"(Epoch: \S+|Iter: \S+|Evaluation at iteration \d+)", text)


def assert_same_outcome(actual, expected, last="epoch_2"):
    """Weights, optimizer, averages and generators; and each metric once in every sink."""
    for name in (last, "best"):
        saved = (load_file(f"{run}/checkpoints/{name}.safetensors") for run in (actual, expected))
        assert_same_bits(
            *({k: v for k, v in each.items() if "processes/" not in k} for each in saved)
        )
    for read in (jsonl_points, lambda run: tensorboard_points(f"{run}/tb_logs")):
        assert without_times(read(actual)) == without_times(read(expected))
        assert [step for step, _ in read(actual)["iter_time"]] == [
            s for s, _ in read(expected)["lr"]
        ]
    assert progress_lines(actual) == progress_lines(expected)
