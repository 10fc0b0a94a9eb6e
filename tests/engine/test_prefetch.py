"""The next batch is sent before this one's update. The CPU stands in for a GPU."""

import os
import signal

import numpy as np
import pytest

import neutral_train as nt
from neutral_train.errors import TrainingInterrupted
from support import assert_same_bits, checkpoint_names, hook, kit_for, stop_after

pytestmark = pytest.mark.needs("torch")


class Noisy:
    """Draws from the generator that dropout uses."""

    def __init__(self):
        self.inputs, self.targets = kit_for("torch").data(28)

    def __len__(self):
        return 28

    def __getitem__(self, index):
        import torch

        return self.inputs[index] + torch.randn(4).numpy(), self.targets[index]


class Stream:
    def __iter__(self):
        return iter(loader_of("native"))


def loader_of(kind):
    from torch.utils.data import DataLoader

    if kind == "native":
        return DataLoader(Noisy(), 4, shuffle=True)
    workers = int(kind == "workers")
    return Stream() if kind == "stream" else nt.data.Loader(Noisy(), 4, True, workers=workers)


@pytest.fixture
def train(monkeypatch):
    def run(loader, is_ahead, hooks=(), on_step=lambda trainer: None, **options):
        import torch

        monkeypatch.setattr("neutral_train_torch.transfers.DEVICE_TYPES", ("cpu",) * is_ahead)
        model = kit_for("torch").mlp(dropout=0.5)
        optimizer = torch.optim.Adam(model.parameters())
        options = {
            "max_iters": 17,
            "loss_fn": "mse",
            "seed": 0,
            "work_dir": str(is_ahead),
        } | options
        trainer = nt.Trainer(model, optimizer, None, loader, **options)
        trainer.register_hooks(hooks)
        model.register_forward_hook(lambda *_: on_step(trainer))
        optimizer.register_step_pre_hook(
            lambda *_: run.ahead.append(bool(trainer.run_state.stream._ahead))
        )
        trainer.train()
        return kit_for("torch").weights(model)

    run.ahead = []
    return run


@pytest.mark.parametrize("accumulate", [1, 2])
@pytest.mark.parametrize("kind", ["native", "ours", "stream"])
def test_the_bits_are_the_same_also_after_a_stop(train, kind, accumulate):
    def interrupt(trainer):
        if trainer.cur_iter in stops:
            trainer.optimizer.register_step_post_hook(
                lambda *_: os.kill(os.getpid(), signal.SIGTERM)
            )

    for stops in ([3], [9], [13]):  # noqa: B007
        with pytest.raises(TrainingInterrupted):
            train(loader_of(kind), True, on_step=interrupt, accumulate=accumulate)
    resumed = train(loader_of(kind), True, accumulate=accumulate)
    assert np.mean(train.ahead) > 0.7
    assert_same_bits(resumed, train(loader_of(kind), False, accumulate=accumulate))


def test_a_hook_keeps_its_place_before_the_next_batch_unless_workers_read_ahead(train):
    train(loader_of("native"), True, [hook(after_iter=repr)], work_dir=None)
    assert not any(train.ahead)
    train(loader_of("workers"), True, [stop_after(3)])
    assert train.ahead[17:] == [True] * 4
    assert_same_bits(train(loader_of("workers"), True), train(loader_of("ours"), False))


def test_a_failure_of_the_next_batch_costs_no_update(train):
    class Failing(list):
        def __iter__(self):
            yield from kit_for("torch").batches(5)
            raise KeyError("planted")

    with pytest.raises(KeyError, match="planted"):
        train(Failing(range(9)), True)
    assert checkpoint_names("True") == ["iter_4.safetensors"]
