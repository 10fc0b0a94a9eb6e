"""The time of a PyTorch step under each trainer, against a bare loop."""

import argparse
import importlib.util
import logging
from functools import partial
from types import SimpleNamespace

import torch
from rounds import TimedBatches, print_ratios, run_rounds
from torch import nn
from torch.nn.functional import cross_entropy

import neutral_train as nt
from neutral_train_torch.recipes.resnet import resnet_features

SGD = {"lr": 0.01, "momentum": 0.9}


def mlp():
    return nn.Sequential(
        nn.Linear(64, 128), nn.ReLU(), nn.Linear(128, 128), nn.ReLU(), nn.Linear(128, 10)
    )


def resnet18():
    features, channels = resnet_features(18)
    return nn.Sequential(features, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(channels, 10))


def bare_loop(model, batches):
    optimizer = torch.optim.SGD(model.parameters(), **SGD)
    for inputs, labels in batches:
        optimizer.zero_grad()
        cross_entropy(model(inputs), labels).backward()
        optimizer.step()


def ours(model, batches, optimizer=None):
    optimizer = optimizer or torch.optim.SGD(model.parameters(), **SGD)
    nt.Trainer(model, optimizer, None, batches, max_epochs=1, loss_fn="cross_entropy").train()


def core_pytorch_utils(model, batches):
    import cpu

    class WithLoss(nn.Module):
        def __init__(self):
            super().__init__()
            self.model = model

        def forward(self, batch):
            return cross_entropy(self.model(batch[0]), batch[1])

    optimizer = torch.optim.SGD(model.parameters(), **SGD)
    schedule = torch.optim.lr_scheduler.ConstantLR(optimizer, 1.0)
    cpu.setup_logger("cpu")
    batches.sampler, batches.batch_sampler = None, SimpleNamespace(sampler=None)  # It asks.
    cpu.Trainer(WithLoss(), optimizer, schedule, batches, max_epochs=1).train()


def ignite(model, batches):
    from ignite.engine import create_supervised_trainer

    optimizer = torch.optim.SGD(model.parameters(), **SGD)
    create_supervised_trainer(model, optimizer, cross_entropy).run(batches)


def lightning(model, batches):
    import lightning as pl
    from lightning.pytorch.plugins.environments import LightningEnvironment

    class Module(pl.LightningModule):
        def __init__(self):
            super().__init__()
            self.model = model

        def training_step(self, batch):
            return cross_entropy(self.model(batch[0]), batch[1])

        def configure_optimizers(self):
            return torch.optim.SGD(model.parameters(), **SGD)

    logging.getLogger("lightning.pytorch").setLevel(logging.ERROR)
    options = {"accelerator": "cpu", "enable_progress_bar": False}
    pl.Trainer(max_epochs=1, plugins=LightningEnvironment(), **options).fit(Module(), batches)


PEERS = {
    "cpu": ("core-pytorch-utils", core_pytorch_utils),
    "ignite": ("Ignite", ignite),
    "lightning": ("Lightning", lightning),
}
# The model, a batch's shape, the steps that are timed and left out, and the threads.
WORK = {"mlp": (mlp, (32, 64), 500, 20, 1), "resnet18": (resnet18, (8, 3, 128, 128), 4, 2, 2)}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", choices=WORK)
    parser.add_argument("--rounds", type=int, default=15)
    args = parser.parse_args()
    build, shape, steps, warmup, threads = WORK[args.model]
    torch.set_num_threads(threads)
    torch.manual_seed(0)
    data = [(torch.randn(shape), torch.randint(10, shape[:1])) for _ in range(min(steps, 50))]
    trainers = {
        "bare loop": bare_loop,
        "neutral_train, native optimizer": ours,
        "neutral_train, `nt.optim`": partial(ours, optimizer=nt.optim.SGD(**SGD)),
    }
    for module, (name, train) in PEERS.items() if args.model == "mlp" else ():
        if importlib.util.find_spec(module):
            trainers[name] = train
        else:
            print(f"{name} is left out. Install benchmarks/peers.txt to have it.")
    contenders = {
        name: lambda batches, train=train: train(build(), batches)
        for name, train in trainers.items()
    }
    seconds = run_rounds(contenders, lambda: TimedBatches(data, steps, warmup), args.rounds)
    print_ratios(seconds, "bare loop")


if __name__ == "__main__":
    main()
