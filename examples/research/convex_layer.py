"""A `cvxpylayers` layer: learn a linear map whose outputs are projected onto the simplex."""

import cvxpy as cp
import numpy as np
import torch
from cvxpylayers.torch import CvxpyLayer
from torch import nn

import neutral_train as nt


class OntoSimplex(nn.Module):
    def __init__(self, size):
        super().__init__()
        point, nearest = cp.Parameter(size), cp.Variable(size, nonneg=True)
        problem = cp.Problem(cp.Minimize(cp.sum_squares(nearest - point)), [cp.sum(nearest) == 1])
        self.solver = CvxpyLayer(problem, [point], [nearest])

    def forward(self, points):
        return self.solver(points)[0]


def build():
    nt.set_random_seed(0)
    inputs = np.random.randn(64, 3)
    loader = nt.data.Loader(nt.data.ArrayDataset(inputs, np.eye(3)[inputs.argmax(1)]), 16)
    model = nn.Sequential(nn.Linear(3, 3), OntoSimplex(3)).double()
    optimizer = torch.optim.Adam(model.parameters(), 0.05)
    settings = {"max_epochs": 8, "loss_fn": nn.MSELoss(), "work_dir": "work_dir/cvxpylayers"}
    return nt.Trainer(model, optimizer, None, loader, **settings)


if __name__ == "__main__":
    build().train()
