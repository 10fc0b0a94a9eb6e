"""Each rank's peak memory as a sharded model of 1 GB trains, is saved and is loaded. Linux only.

OMP_NUM_THREADS=1 torchrun --nproc-per-node 2 benchmarks/sharded_memory.py
"""

import gc
import re
import tempfile
from contextlib import contextmanager
from pathlib import Path

import torch
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

import neutral_train as nt

WIDTH, LAYERS = 4096, 16
rank, _, world_size = nt.init_distributed()
mesh, peaks = init_device_mesh("cpu", (world_size,)), {}


@contextmanager
def peak_of(phase):
    Path("/proc/self/clear_refs").write_text("5")  # The peak starts again.
    yield
    peaks[phase] = (
        int(re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[1]) / 1024
    )


def new_trainer():
    layers = (fully_shard(nn.Linear(WIDTH, WIDTH), mesh=mesh) for _ in range(LAYERS))
    model = fully_shard(nn.Sequential(*layers), mesh=mesh)
    batches = [(torch.randn(4, WIDTH), torch.randn(4, WIDTH))] * 3
    options = {"max_epochs": 1, "loss_fn": "mse", "work_dir": None}
    return nt.Trainer(model, nt.optim.AdamW(1e-5), None, batches, **options)


torch.manual_seed(rank)
with tempfile.TemporaryDirectory() as folder:
    path = nt.all_gather(f"{folder}/saved.safetensors")[0]
    trainer = new_trainer()
    with peak_of("training"):
        trainer.train()
    with peak_of("saving"):
        trainer.save_checkpoint(path)
    del trainer
    gc.collect()
    trainer = new_trainer()
    with peak_of("loading"):
        trainer.train(path)
    print(f"The file has {Path(path).stat().st_size / 2**30:.2f} GB.")
    for number, theirs in enumerate(nt.all_gather(peaks)):
        each = (
            f"{n} {peak:.0f} MB ({peak / theirs['training']:.2f})" for n, peak in theirs.items()
        )
        print(f"Rank {number}: {', '.join(each)}")
