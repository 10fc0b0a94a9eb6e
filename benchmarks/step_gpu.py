"""A whole run of ResNet-50 on a GPU in bfloat16, against a bare loop. Batches start on the host."""

import argparse
from functools import partial

import torch
from rounds import print_ratios, time_whole_calls
from step_torch import resnet
from torch.nn.functional import cross_entropy

import neutral_train as nt

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--device", default="cuda", help="cpu only shows that the script works")
parser.add_argument("--batch", type=int, default=128)
parser.add_argument("--steps", type=int, default=150)
parser.add_argument("--rounds", type=int, default=5)
args = parser.parse_args()


def parts():
    model = resnet(50, 1000).to(args.device, memory_format=torch.channels_last)
    return model, torch.optim.SGD(model.parameters(), 0.001, 0.9, fused=True)


def bare_loop(model, optimizer):
    for batch in batches:
        inputs, labels = (each.to(args.device, non_blocking=True) for each in batch)
        with torch.autocast(args.device, torch.bfloat16):
            outputs = model(inputs)
        optimizer.zero_grad()
        cross_entropy(outputs.float(), labels).backward()
        optimizer.step()


class Watching(nt.HookBase):
    def after_iter(self):
        """Any such hook makes the host wait for each update."""


def ours(*hooks):
    options = {"loss_fn": "cross_entropy", "enable_amp": True, "amp_dtype": "bfloat16"}
    trainer = nt.Trainer(*parts(), None, batches, max_epochs=1, **options)
    trainer.register_hooks(hooks)
    return trainer.train


torch.manual_seed(0)
data = [(torch.randn(args.batch, 3, 224, 224), torch.randint(1000, (args.batch,))) for _ in "abcd"]
batches = [data[n % len(data)] for n in range(args.steps)]
contenders = {
    "bare loop": lambda: partial(bare_loop, *parts()),
    "neutral_train": ours,
    "neutral_train, with a hook that watches": lambda: ours(Watching()),
}
wait = torch.cuda.synchronize if args.device == "cuda" else lambda: None
print_ratios(time_whole_calls(contenders, args.steps, args.rounds, wait), "bare loop")
