"""A neural SDE with `torchsde`: learn the drift that turns each point a quarter circle."""

import numpy as np
import torch
import torchsde
from torch import nn

import neutral_train as nt


class NeuralSde(nn.Module):
    noise_type, sde_type = "diagonal", "ito"

    def __init__(self):
        super().__init__()
        self.drift = nn.Linear(2, 2)
        self.spread = nn.Parameter(torch.full((2,), 0.1))

    def f(self, time, state):
        return self.drift(state)

    def g(self, time, state):
        return self.spread.expand_as(state)

    def forward(self, start):
        return torchsde.sdeint(self, start, torch.tensor([0.0, 1.0]), method="euler", dt=0.1)[-1]


def build():
    nt.set_random_seed(0)
    points = np.random.randn(128, 2)
    loader = nt.data.Loader(nt.data.ArrayDataset(points, points @ [[0, 1], [-1, 0]]), 32)
    model = NeuralSde()
    optimizer = torch.optim.Adam(model.parameters(), 0.05)
    settings = {"max_epochs": 12, "loss_fn": nn.MSELoss(), "work_dir": "work_dir/torchsde"}
    return nt.Trainer(model, optimizer, None, loader, **settings)


if __name__ == "__main__":
    build().train()
