"""The time of a whole PyTorch run under each trainer, against a bare loop, for each step."""

import argparse
import importlib.util
import logging
from functools import partial

import torch
from rounds import print_ratios, time_whole_calls
from torch import nn
from torch.nn.functional import cross_entropy
from torch.optim.lr_scheduler import CosineAnnealingLR

import neutral_train as nt
from neutral_train_torch.recipes.resnet import resnet_features

# The bare loop's optimizer, and the spec that takes its place in our Trainer, if any.
OPTIMIZERS = {
    "sgd": (partial(torch.optim.SGD, lr=0.01, momentum=0.9), None),
    "adamw": (partial(torch.optim.AdamW, lr=1e-3), None),
    "nt.adamw": (partial(torch.optim.AdamW, lr=1e-3, fused=True), nt.optim.AdamW(1e-3)),
}


def mlp():
    return nn.Sequential(
        nn.Linear(64, 128), nn.ReLU(), nn.Linear(128, 128), nn.ReLU(), nn.Linear(128, 10)
    )


def resnet(depth=18, classes=10):
    features, channels = resnet_features(depth)
    head = nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(channels, classes)
    return nn.Sequential(features, *head)


def bare_loop(model, optimizer, schedule, batches):
    def train():
        for inputs, labels in batches:
            optimizer.zero_grad()
            cross_entropy(model(inputs), labels).backward()
            optimizer.step()
            schedule.step()

    return train


def ours(model, optimizer, schedule, batches, spec=None):
    if spec is not None:
        optimizer, schedule = spec, nt.schedules.Cosine()
    options = {"max_epochs": 1, "loss_fn": "cross_entropy", "by_epoch": False}
    return nt.Trainer(model, optimizer, schedule, batches, **options).train


def ignite(model, optimizer, schedule, batches):
    from ignite.engine import Events, create_supervised_trainer
    from ignite.handlers import LRScheduler, TerminateOnNan
    from ignite.metrics import RunningAverage

    engine = create_supervised_trainer(model, optimizer, cross_entropy)
    engine.add_event_handler(Events.ITERATION_STARTED, LRScheduler(schedule))
    engine.add_event_handler(Events.ITERATION_COMPLETED, TerminateOnNan())
    RunningAverage(output_transform=lambda loss: loss).attach(engine, "loss")
    engine.add_event_handler(Events.ITERATION_COMPLETED(every=50), lambda e: print(e.state.metrics))
    return partial(engine.run, batches)


def lightning(model, optimizer, schedule, batches):
    import lightning as pl
    from lightning.pytorch.plugins.environments import LightningEnvironment

    class Module(pl.LightningModule):
        def __init__(self):
            super().__init__()
            self.model = model

        def training_step(self, batch):
            return cross_entropy(self.model(batch[0]), batch[1])

        def configure_optimizers(self):
            return [optimizer], [{"scheduler": schedule, "interval": "step"}]

    logging.getLogger("lightning.pytorch").setLevel(logging.ERROR)
    options = {"accelerator": "cpu", "enable_progress_bar": False}
    trainer = pl.Trainer(max_epochs=1, plugins=LightningEnvironment(), **options)
    return partial(trainer.fit, Module(), torch.utils.data.DataLoader(batches, batch_size=None))


PEERS = {"ignite": ("Ignite", ignite), "lightning": ("Lightning", lightning)}
# The model, a batch's shape, the steps and the threads.
WORK = {"mlp": (mlp, (32, 64), 3000, 1), "resnet18": (resnet, (8, 3, 128, 128), 40, 2)}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", choices=WORK)
    parser.add_argument("optimizer", choices=OPTIMIZERS)
    parser.add_argument("--rounds", type=int, default=15)
    args = parser.parse_args()
    (build, shape, steps, threads), (rule, spec) = WORK[args.model], OPTIMIZERS[args.optimizer]
    torch.set_num_threads(threads)
    torch.set_flush_denormal(True)  # The momentum of a dead unit would slow either loop, by chance.
    torch.manual_seed(0)
    data = [(torch.randn(shape), torch.randint(10, shape[:1])) for _ in range(min(steps, 50))]
    batches = data * (steps // len(data))
    trainers = {"bare loop": bare_loop, "neutral_train": partial(ours, spec=spec)}
    for module, (name, trainer) in PEERS.items() if args.model == "mlp" else ():
        if importlib.util.find_spec(module):
            trainers[name] = trainer
        else:
            print(f"{name} is left out. Install benchmarks/peers.txt to have it.")

    def new_run(trainer):
        optimizer = rule((model := build()).parameters())
        return trainer(model, optimizer, CosineAnnealingLR(optimizer, steps), batches)

    contenders = {name: partial(new_run, trainer) for name, trainer in trainers.items()}
    print_ratios(time_whole_calls(contenders, steps, args.rounds), "bare loop")


if __name__ == "__main__":
    main()
