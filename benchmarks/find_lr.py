"""Compares the rate that `find_lr` suggests with a grid of short trainings."""

import argparse
import inspect
import math

import numpy as np
import torch
from sklearn.datasets import load_diabetes, load_digits
from torch import nn

import neutral_train as nt

NUM_UPDATES, SEEDS = 200, range(3)
OPTIMIZERS = {
    "SGD": lambda model, rate: torch.optim.SGD(model.parameters(), rate, momentum=0.9),
    "Adam": lambda model, rate: torch.optim.Adam(model.parameters(), rate),
}


class Transformer(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding, self.head = nn.Embedding(128, 48), nn.Linear(48, 128)
        self.positions = nn.Parameter(torch.randn(32, 48) / 10)
        layer = nn.TransformerEncoderLayer(48, 4, 96, dropout=0.0, batch_first=True)
        self.layers = nn.TransformerEncoder(layer, 2)

    def forward(self, tokens):
        mask = nn.Transformer.generate_square_subsequent_mask(32)
        hidden = self.layers(self.embedding(tokens) + self.positions, mask, is_causal=True)
        return self.head(hidden).transpose(1, 2)


def cnn():
    first = nn.Conv2d(1, 8, 3, padding=1), nn.BatchNorm2d(8), nn.ReLU()
    second = nn.Conv2d(8, 16, 3, 2, 1), nn.BatchNorm2d(16), nn.ReLU()
    return nn.Sequential(
        nn.Unflatten(1, (1, 8, 8)), *first, *second, nn.Flatten(), nn.Linear(256, 10)
    )


def mlp(*sizes):
    return nn.Sequential(nn.Linear(*sizes[:2]), nn.ReLU(), nn.Linear(*sizes[1:]))


def problems():
    """Yield a name, the model's builder, the inputs and targets, the batch size and the loss."""
    pixels, labels = load_digits(return_X_y=True)
    digits, entropy = ((pixels / 16).astype("f"), labels), nn.CrossEntropyLoss()
    yield "digits, MLP", lambda: mlp(64, 64, 10), digits, 32, entropy
    yield "digits, CNN", cnn, digits, 32, entropy
    x, y = (((a - a.mean(0)) / a.std(0)).astype("f") for a in load_diabetes(return_X_y=True))
    yield "diabetes, MLP", lambda: mlp(10, 32, 1), (x, y[:, None]), 16, nn.MSELoss()
    text = np.array(list(inspect.getsource(argparse).encode("ascii", "ignore")))
    lines = text[: len(text) // 33 * 33].reshape(-1, 33)
    yield "characters, transformer", Transformer, (lines[:, :-1], lines[:, 1:]), 8, entropy


def compare(build, arrays, size, loss_fn, make_optimizer):
    order = np.random.RandomState(0).permutation(len(arrays[0]))
    cut = len(order) * 4 // 5
    train, held_out = (
        [torch.tensor(a[part]) for a in arrays] for part in (order[:cut], order[cut:])
    )

    def suggestion(seed):
        torch.manual_seed(seed)
        model, loader = build(), nt.data.Loader(nt.data.ArrayDataset(*train), size, shuffle=True)
        options = {"max_epochs": 1, "loss_fn": loss_fn, "seed": seed}
        trainer = nt.Trainer(model, make_optimizer(model, 1e-3), None, loader, **options)
        return nt.debug.find_lr(trainer).suggestion

    def held_out_loss(rate):
        torch.manual_seed(0)
        optimizer = make_optimizer(model := build(), rate)
        for rows in np.random.RandomState(0).randint(cut, size=(NUM_UPDATES, size)):
            optimizer.zero_grad()
            loss_fn(model(train[0][rows]), train[1][rows]).backward()
            optimizer.step()
        loss = loss_fn(model.eval()(held_out[0]), held_out[1]).item()
        return loss if math.isfinite(loss) else math.inf

    best = min((held_out_loss(rate), rate) for rate in np.geomspace(1e-4, 1, 9))
    found = [rate and (rate, round(held_out_loss(rate), 3)) for rate in map(suggestion, SEEDS)]
    return f"the grid's best is {best[1]:.2g} with {best[0]:.3f}; (suggestion, loss): {found}"


if __name__ == "__main__":
    for name, *problem in problems():
        for kind, make_optimizer in OPTIMIZERS.items():
            print(f"{name}, {kind}: {compare(*problem, make_optimizer)}", flush=True)
