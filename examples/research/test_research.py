"""Run with `tox -e research`, which installs the four libraries."""

import runpy
from pathlib import Path

import pytest
import torch

import neutral_train as nt


def plain_loop(trainer, loss_fn):
    model, losses = trainer.model, []
    dtype = next(model.parameters()).dtype
    for _ in range(trainer.max_epochs):
        for batch in trainer.data_loader:
            inputs, targets = (torch.tensor(each, dtype=dtype) for each in batch)
            loss = loss_fn(model(inputs), targets) if loss_fn else model((inputs, targets)).mean()
            trainer.optimizer.zero_grad()
            loss.backward()
            trainer.optimizer.step()
            losses.append(loss.item())
    return losses


@pytest.mark.parametrize(
    "name", ["meta_learning", "quadratic_program", "convex_layer", "neural_sde"]
)
def test_it_learns_and_equals_a_plain_loop(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    build = runpy.run_path(str(Path(__file__).with_name(f"{name}.py")))["build"]
    plain = build()
    losses = plain_loop(plain, None if name == "meta_learning" else torch.nn.MSELoss())
    assert sum(losses[-4:]) < 0.5 * sum(losses[:4])
    trainer = build()
    assert [each for each in nt.debug.diagnose(trainer).findings if each.severity == "error"] == []
    trainer.train()
    torch.testing.assert_close(trainer.model.state_dict(), plain.model.state_dict(), rtol=0, atol=0)
