"""With the framework's own parts, the Trainer gives a hand-written loop's weights to the bit."""

import numpy as np
import pytest

import neutral_train as nt
from support import assert_same_bits, differ, kit_for


@pytest.mark.needs("torch")
@pytest.mark.parametrize("rule", ["SGD", "AdamW"])
@pytest.mark.parametrize("clip", [0.0, 0.05])
def test_pytorch(rule, clip):
    import torch

    kit = kit_for("torch")

    def parts():
        torch.manual_seed(3)
        model = kit.mlp(norm=True, dropout=0.3)
        settings = {"momentum": 0.9} if rule == "SGD" else {}
        optimizer = getattr(torch.optim, rule)(model.parameters(), 0.05, **settings)
        scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 4)
        dataset = torch.utils.data.TensorDataset(*map(torch.tensor, kit.data(45)))
        return model, optimizer, scheduler, kit.native_loader(dataset, 8, shuffle=True)

    model, optimizer, scheduler, loader = parts()
    start = kit.weights(model)
    for _ in range(4):
        for x, y in loader:
            optimizer.zero_grad()
            torch.nn.functional.mse_loss(model(x), y).backward()
            if clip:
                torch.nn.utils.clip_grad_norm_(model.parameters(), clip)
            optimizer.step()
        scheduler.step()
    next_draw = kit.uniform()

    trainer = nt.Trainer(*parts(), max_epochs=4, loss_fn=torch.nn.MSELoss(), clip_grad_norm=clip)
    trainer.train()
    assert differ(start, kit.weights(model))
    assert_same_bits(kit.weights(trainer.model), kit.weights(model))
    assert kit.uniform() == next_draw


@pytest.mark.needs("mxnet")
@pytest.mark.parametrize("rule", ["sgd", "adam"])
@pytest.mark.parametrize("hybridize", [False, True])
def test_gluon(rule, hybridize):
    kit = kit_for("mxnet")
    import mxnet as mx
    from mxnet import autograd, gluon

    def parts():
        mx.random.seed(3)
        np.random.seed(3)
        net = kit.sequential(gluon.nn.Dense(8), gluon.nn.BatchNorm(), kit.relu(), gluon.nn.Dense(2))
        net.initialize(mx.init.Xavier())
        net.hybridize(hybridize)
        schedule = mx.lr_scheduler.CosineScheduler(20, 0.05, warmup_steps=3)
        settings = {"lr_scheduler": schedule, "wd": 1e-3}
        settings |= {"momentum": 0.9} if rule == "sgd" else {}
        optimizer = gluon.Trainer(net.collect_params(), rule, settings)
        loader = kit.native_loader(gluon.data.ArrayDataset(*kit.data(45)), 8, shuffle=True)
        return net, optimizer, None, loader

    net, optimizer, _, loader = parts()
    loss_fn, losses = gluon.loss.L2Loss(), []
    for _ in range(4):
        for x, y in loader:
            with autograd.record():
                loss = loss_fn(net(x), y).mean()
            loss.backward()
            optimizer.step(1)
            losses.append(loss.asscalar())

    trainer = nt.Trainer(*parts(), max_epochs=4, loss_fn=loss_fn)
    trainer.train()
    assert losses[-1] < losses[0]
    assert_same_bits(kit.weights(trainer.model), kit.weights(net))
