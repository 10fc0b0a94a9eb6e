"""A PyTorch run leaves the process, the model and the optimizer as a plain loop would."""

import copy
import gc
import io
import pickle
import weakref

import pytest

import neutral_train as nt
from support import kit_for, run_python, stop_after

pytestmark = pytest.mark.needs("torch")

WHOLE_RUN = """
    import builtins, os, sys
    import numpy, torch, torch._dynamo

    def snapshot():
        owners = (builtins, numpy, torch, torch.nn.functional, torch.nn.Module, torch.Tensor)
        found = {
            (owner.__name__, name): value
            for owner in (*owners, torch.optim.Optimizer, torch.utils.data.DataLoader)
            for name, value in vars(owner).items()
            if not isinstance(value, type(sys)) and name != "__slotnames__"
        }
        return found, list(sys.meta_path), dict(os.environ)

    before = snapshot()
    import neutral_train as nt

    nt.set_random_seed(0), nt.collect_env()
    model = torch.nn.Sequential(torch.nn.Linear(4, 2), torch.nn.BatchNorm1d(2))
    batches = [(torch.randn(8, 4), torch.randn(8, 2))] * 2
    for epochs in (1, 2):
        parts = model, nt.optim.AdamW(0.1), nt.schedules.Cosine(4), batches
        trainer = nt.Trainer(*parts, max_epochs=epochs, loss_fn="mse")
        trainer.register_hook(nt.EvalHook(1, lambda: nt.evaluate(model, batches, "mse")))
        trainer.train()
    nt.export_weights(model, "weights.pth")
    after = snapshot()

    assert after[0].keys() == before[0].keys(), after[0].keys() ^ before[0].keys()
    assert [key for key, value in after[0].items() if value is not before[0][key]] == []
    assert after[1] == before[1], after[1]
    assert after[2] == before[2], after[2].items() ^ before[2].items()
    assert not {"mxnet", "neutral_train_mxnet", "neutral_train_convert"} & sys.modules.keys()
"""


def test_the_process_is_not_patched():
    assert "Epoch: [1]" in run_python(WHOLE_RUN, OMP_NUM_THREADS=None)


def test_a_seed_that_waits_for_pytorch_leaves_no_finder():
    script = """
        import sys, neutral_train as nt
        nt.set_random_seed(3)
        import torch
        print(torch.initial_seed(), any("neutral_train" in repr(each) for each in sys.meta_path))
    """
    assert run_python(script).split() == ["3", "False"]


def parts(schedule):
    import torch

    model = kit_for("torch").mlp(norm=True)
    optimizer = torch.optim.SGD(model.parameters(), 0.1, momentum=0.9)
    scheduler = {
        "none": lambda: None,
        "neutral": lambda: nt.schedules.Cosine(6),
        "native": lambda: torch.optim.lr_scheduler.StepLR(optimizer, 1),
        "gradual": lambda: nt.GradualWarmupScheduler(
            optimizer, 2, 1, torch.optim.lr_scheduler.StepLR(optimizer, 1)
        ),
    }[schedule]()
    return model, optimizer, scheduler


def train(model, optimizer, scheduler, stop=None):
    batches = kit_for("torch").batches()
    trainer = nt.Trainer(model, optimizer, scheduler, batches, max_epochs=2, loss_fn="mse")
    trainer.register_hooks(
        [nt.EMAHook(0.5), nt.EvalHook(1, lambda: nt.evaluate(trainer.model, batches, "mse"))]
    )
    trainer.register_hook(stop_after(stop))
    trainer.train()


def outline(model, optimizer):
    """Each object's class, its attributes' names, and how many hooks it has."""
    return [
        (type(each), {name: len(v) if "hooks" in name else None for name, v in vars(each).items()})
        for each in (optimizer, *model.modules(), *model.parameters(), *model.buffers())
    ]


@pytest.mark.parametrize("schedule", ["none", "neutral", "native", "gradual"])
def test_the_model_and_the_optimizer_stay_ordinary_and_are_freed(schedule):
    import torch

    model, optimizer, scheduler = parts(schedule)
    optimizer.step()  # PyTorch's own schedulers mark an optimizer at its first step.
    before = outline(model, optimizer)
    train(model, optimizer, scheduler)
    assert outline(model, optimizer) == before
    assert not any(parameter._backward_hooks for parameter in model.parameters())

    torch.save((model, optimizer), saved := io.BytesIO())
    for content in (saved.getvalue(), pickle.dumps(copy.deepcopy((model, optimizer)))):
        assert b"neutral_train" not in content

    references = [weakref.ref(each) for each in (model, optimizer, model[0].weight)]
    del model, optimizer, scheduler
    gc.collect()
    assert [reference() for reference in references] == [None] * 3


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda value: pickle.loads(pickle.dumps(value))])
def test_a_copy_of_a_warmup_drives_its_own_optimizer(clone):
    _, optimizer, scheduler = parts("native")
    copied = clone(nt.LRWarmupScheduler(scheduler))
    with pytest.warns(UserWarning):  # A copied optimizer has lost PyTorch's record of its steps.
        copied.epoch_update()
    rates = [each.param_groups[0]["lr"] for each in (optimizer, copied.optimizer)]
    assert rates == pytest.approx([0.1, 0.01])


def test_a_run_resumes_on_an_optimizer_whose_first_scheduler_is_gone():
    import torch

    model, optimizer, scheduler = parts("native")
    train(model, optimizer, scheduler, stop=3)
    del scheduler
    gc.collect()
    train(model, optimizer, torch.optim.lr_scheduler.StepLR(optimizer, 1))
    assert optimizer.param_groups[0]["lr"] == pytest.approx(0.001)
