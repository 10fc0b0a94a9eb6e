"""A `qpth` layer: learn the polytope that points have been projected onto."""

import numpy as np
import torch
from qpth.qp import QPFunction
from torch import nn

import neutral_train as nt


class Projection(nn.Module):
    """The nearest z with G z <= 1."""

    def __init__(self):
        super().__init__()
        self.faces = nn.Parameter(torch.cat([torch.eye(2), -torch.eye(2)]).double() / 2)

    def forward(self, points):
        identity, none = torch.eye(2).to(points), points.new_empty(0)
        return QPFunction(verbose=-1)(identity, -points, self.faces, points.new_ones(4), none, none)


def build():
    points = np.random.RandomState(0).randn(128, 2) * 2
    loader = nt.data.Loader(nt.data.ArrayDataset(points, points.clip(-1, 1)), 32)
    model = Projection()
    optimizer = torch.optim.Adam(model.parameters(), 0.03)
    settings = {"max_epochs": 10, "loss_fn": nn.MSELoss(), "work_dir": "work_dir/qpth"}
    return nt.Trainer(model, optimizer, None, loader, **settings)


if __name__ == "__main__":
    build().train()
