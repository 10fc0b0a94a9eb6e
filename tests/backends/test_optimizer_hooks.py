"""Every update goes through the optimizer's own `step`."""

import contextlib
import functools

import pytest

import neutral_train as nt
from support import assert_same_bits


def trainer_with(kind):
    import torch

    model = torch.nn.Linear(2, 1)
    optimizer, batches = kind(model.parameters(), 0.1), [(torch.ones(3, 2), torch.ones(3))] * 2
    return nt.Trainer(model, optimizer, None, batches, max_epochs=1, loss_fn="mse")


@pytest.mark.needs("torch")
@pytest.mark.parametrize("when", ["pre", "post"])
@pytest.mark.parametrize("is_global", [False, True])
def test_step_hooks_are_called(when, is_global):
    import torch
    from torch.optim.optimizer import (
        register_optimizer_step_post_hook,
        register_optimizer_step_pre_hook,
    )

    trainer, calls = trainer_with(torch.optim.SGD), []
    register = getattr(trainer.optimizer, f"register_step_{when}_hook")
    if is_global:
        is_pre = when == "pre"
        register = register_optimizer_step_pre_hook if is_pre else register_optimizer_step_post_hook
    with contextlib.ExitStack() as stack:
        stack.callback(register(lambda *_: calls.append(when)).remove)
        trainer.train()
    assert calls == [when] * 2


@pytest.mark.needs("torch")
@pytest.mark.parametrize("on_the_class", [False, True])
def test_a_step_that_is_wrapped_later_is_called(on_the_class):
    import torch

    class Own(torch.optim.SGD):
        def step(self):
            super().step()

    trainer, calls = trainer_with(Own), []
    owner = Own if on_the_class else trainer.optimizer
    inner = owner.step
    owner.step = functools.wraps(inner)(lambda *args: calls.append(inner(*args)))
    trainer.train()
    assert len(calls) == 2


@pytest.mark.needs("torch")
def test_the_profiler_sees_the_step():
    import torch

    with torch.autograd.profiler.profile() as profile:
        trainer_with(torch.optim.SGD).train()
    assert [event.name for event in profile.function_events].count("Optimizer.step#SGD.step") == 2


@pytest.mark.needs("torch")
def test_a_patch_of_sgd_itself_is_called(monkeypatch):
    import torch

    trainer, calls = trainer_with(torch.optim.SGD), []
    monkeypatch.setattr(torch.optim.SGD, "step", lambda self: calls.append(self))
    trainer.train()
    assert calls == [trainer.optimizer] * 2


@pytest.mark.parametrize("rule", ["SGD", "AdamW", "native"])
def test_nothing_but_step_changes_the_weights(kit, trainer_for, rule):
    model, calls = kit.mlp(), []
    optimizer = kit.native_adam(model, 0.1) if rule == "native" else getattr(nt.optim, rule)(0.1)
    trainer = trainer_for(model, optimizer, max_epochs=1)
    trainer.optimizer.step = lambda *args, **kwargs: calls.append(args)
    trainer.train()
    assert len(calls) == 3
    assert_same_bits(kit.weights(model), kit.weights(kit.mlp()))
