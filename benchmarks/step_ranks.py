"""A whole run on two ranks, against a bare loop over the same wrapper. Start it with

OMP_NUM_THREADS=1 torchrun --nproc-per-node 2 benchmarks/step_ranks.py ddp
"""

import argparse

import torch
import torch.distributed as dist
from rounds import print_ratios, time_whole_calls
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.nn.functional import cross_entropy

import neutral_train as nt


def mlp():
    wide = args.width
    return nn.Sequential(
        nn.Linear(256, wide), nn.ReLU(), nn.Linear(wide, wide), nn.ReLU(), nn.Linear(wide, 10)
    )


def sharded(model):
    for part in (*model[::2], model):
        fully_shard(part, mesh=mesh)
    return model


def bare_loop(model):
    optimizer = torch.optim.AdamW(model.parameters())

    def train():
        for inputs, labels in batches:
            optimizer.zero_grad()
            cross_entropy(model(inputs), labels).backward()
            optimizer.step()

    return train


def ours(model):
    optimizer = torch.optim.AdamW(model.parameters())
    return nt.Trainer(model, optimizer, None, batches, max_epochs=1, loss_fn="cross_entropy").train


parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("wrapper", choices=["ddp", "fsdp"])
parser.add_argument("--width", type=int, default=512)
parser.add_argument("--rounds", type=int, default=15)
parser.add_argument("--steps", type=int, default=500)
args = parser.parse_args()
rank, _, world_size = nt.init_distributed()
mesh = init_device_mesh("cpu", (world_size,))
torch.set_flush_denormal(True)
torch.manual_seed(rank)
batches = [(torch.randn(64, 256), torch.randint(10, (64,))) for _ in range(50)] * (args.steps // 50)
theirs, own = (
    (nn.parallel.DistributedDataParallel, lambda m: m)
    if args.wrapper == "ddp"
    else (sharded, sharded)
)
contenders = {
    "bare loop": lambda: bare_loop(theirs(mlp())),
    "neutral_train": lambda: ours(own(mlp())),
}
print_ratios(time_whole_calls(contenders, len(batches), args.rounds, dist.barrier), "bare loop")
