"""MAML with `higher`: learn weights from which one gradient step fits any sine wave."""

import higher
import numpy as np
import torch
from torch import nn
from torch.nn.functional import mse_loss

import neutral_train as nt


class Maml(nn.Module):
    def __init__(self):
        super().__init__()
        self.net = nn.Sequential(nn.Linear(1, 32), nn.Tanh(), nn.Linear(32, 1))

    def forward(self, batch):
        losses = []
        for x, y in zip(*batch, strict=True):
            inner = torch.optim.SGD(self.net.parameters(), lr=0.05)
            with higher.innerloop_ctx(self.net, inner, copy_initial_weights=False) as (net, step):
                step.step(mse_loss(net(x[:10]), y[:10]))
                losses.append(mse_loss(net(x[10:]), y[10:]))
        return torch.stack(losses)


def build():
    nt.set_random_seed(0)
    x = np.random.uniform(-3, 3, (64, 20, 1))
    y = np.random.uniform(0.5, 2, (64, 1, 1)) * np.sin(x + np.random.uniform(0, 1, (64, 1, 1)))
    model, loader = Maml(), nt.data.Loader(nt.data.ArrayDataset(x, y), 8)
    optimizer = torch.optim.Adam(model.parameters(), 0.01)
    return nt.Trainer(model, optimizer, None, loader, max_epochs=10, work_dir="work_dir/maml")


if __name__ == "__main__":
    build().train()
