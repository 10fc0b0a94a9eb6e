import math
import os
import random
import signal
import threading

import numpy as np
import pytest
from sklearn.datasets import load_digits

import neutral_train as nt
from neutral_train.debug import RangeTest, find_lr
from neutral_train.errors import DataError, NonFiniteError, UsageError
from support import assert_same_bits, full_run, hook, jsonl_points, kit_for, stop_after
from support.kit import BaseKit

SHORT = {"min_lr": 1e-3, "max_lr": 0.3, "num_updates": 10}


def plain_sweep(batches, rates, bias_ratio=1.0, limit=math.inf):
    """SGD on a linear model with a mean squared error, from the kit's first weights."""
    kit = BaseKit()
    weight, bias, losses = kit.initial((2, 4), 0, "float64"), kit.initial((2,), 1, "float64"), []
    for n, rate in enumerate(rates):
        inputs, targets = batches[n % len(batches)]
        errors = inputs @ weight.T + bias - targets
        losses.append((errors**2).mean())
        gradients = 2 * errors.T @ inputs / errors.size, 2 * errors.sum(0) / errors.size
        factor = min(1, limit / (math.hypot(*map(np.linalg.norm, gradients)) + 1e-6))
        weight = weight - rate * factor * gradients[0]
        bias = bias - rate * bias_ratio * factor * gradients[1]
    return losses


@pytest.mark.parametrize("accumulate", [1, 2])
def test_it_equals_a_plain_loop_with_groups_clipping_and_a_warmup_from_0(
    kit, trainer_for, accumulate
):
    optimizer = nt.optim.SGD(0.1, groups={"*weight": {"lr": 0.1}, "*bias": {"lr": 0.3}})
    batches = kit.batches(2 * accumulate, 8 // accumulate, "float64")
    options = {"accumulate": accumulate, "clip_grad_norm": 0.5, "warmup_t": 5}
    trainer = trainer_for(kit.linear(4, 2, "float64"), optimizer, None, batches, **options)
    found = find_lr(trainer, **SHORT)
    assert found.rates == pytest.approx(np.geomspace(1e-3, 0.3, 10))
    expected = plain_sweep(kit.batches(2, 8, "float64"), found.rates, 3, 0.5)
    assert found.losses == pytest.approx(expected, rel=1e-5)
    assert not os.listdir()


def test_float16_loses_no_rate_while_it_finds_its_scale(kit, trainer_for):
    batches = [(30 * inputs, targets) for inputs, targets in kit.batches(1)]
    options = {"enable_amp": True, "amp_dtype": "float16"}
    trainer = trainer_for(kit.linear(4, 2), loader=batches, **options)
    found = find_lr(trainer, min_lr=1e-5, max_lr=5e-4, num_updates=10)
    assert found.losses == pytest.approx(plain_sweep(batches, found.rates), rel=0.02)
    assert (trainer.run_state.guard.scale, trainer.run_state.guard.num_skipped) == (2**16, 0)


class Shuffling:
    def __init__(self, count):
        self.order, self.generator = list(range(count)), random.Random(0)

    def __len__(self):
        return len(self.order)

    def __iter__(self):
        self.generator.shuffle(self.order)
        return iter(self.order)


def build(kit, work_dir, native, fault):
    def loss(output, targets):
        if fault:
            fault.pop()()
        return ((output - targets) ** 2).mean() * (1 + random.random())

    nt.set_random_seed(0)
    layers = kit.deferred_linear(8), kit.deferred_batch_norm(), kit.dropout(0.5)
    model = kit.compiled(kit.sequential(*layers, kit.deferred_linear(2)))
    dataset = full_run.Augmented(kit)
    loader = (kit.native_loader if native else nt.data.Loader)(
        dataset, 4, sampler=Shuffling(len(dataset))
    )
    optimizer = kit.native_adam(model, 0.01) if native else nt.optim.SGD(0.01, 0.9)
    schedule = kit.native_step_schedule(optimizer, 2, 0.5) if native else nt.schedules.Step(2)
    options = {"max_iters": 9, "by_epoch": False, "warmup_t": 2, "log_period": 1}
    trainer = nt.Trainer(
        model, optimizer, schedule, loader, loss_fn=loss, work_dir=work_dir, **options
    )
    trainer.register_hook(nt.EMAHook(0.5))
    return trainer


def fail():
    raise KeyError("planted")


def interrupt():
    signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)


@pytest.fixture
def ctrl_c_raises():
    """A shell's background job ignores it."""
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, before)


@pytest.mark.usefixtures("ctrl_c_raises")
@pytest.mark.parametrize(
    ("native", "fault"), [(False, None), (True, None), (False, fail), (True, interrupt)]
)
def test_training_ends_on_the_same_bits(kit, native, fault):
    faults = []

    def look(trainer):
        faults[:] = [fault, int, int, int] if fault else []
        try:
            assert len(set(find_lr(trainer, **SHORT).losses)) > 9 and not fault
        except (KeyError, KeyboardInterrupt):
            assert fault and not faults

    def run(work_dir, look):
        trainer = build(kit, work_dir, native, faults)
        trainer.register_hook(stop_after(2))
        look(trainer)  # Before the weights exist.
        trainer.train()
        trainer = build(kit, work_dir, native, faults)
        trainer.register_hook(stop_after(4))
        trainer.load_checkpoint(auto_resume=True)
        for _ in range(2):  # As it is loaded, and then as a stop has left it.
            look(trainer)
            trainer.train()
        averages = nt.read_checkpoint(work_dir).hooks["EMAHook"]["averages"]
        points = jsonl_points(work_dir)
        ends = {"logged": [points["lr"], points["total_loss"]], "drawn": np.random.rand()}
        return kit.weights(trainer.model) | ends | {f"EMA {n}": a for n, a in averages.items()}

    assert_same_bits(run("looked", look), run("plain", lambda _: None))


def test_deferred_weights_are_trained_in_the_test(kit, trainer_for):
    model = kit.deferred_linear(2)
    trainer = trainer_for(model, kit.native_sgd(model, 0.1), loader=kit.batches(1))
    losses = find_lr(trainer, **SHORT).losses
    assert losses == sorted(set(losses), reverse=True) and "weight" not in kit.weights(model)


def test_an_own_step_keeps_its_second_model_optimizer_and_counters(kit, trainer_for):
    def run(work_dir, look):
        head = kit.linear(2, 2)
        second = kit.native_adam(head, 0.01)

        class Own(nt.Trainer):
            def train_one_iter(self):
                inputs, targets = self.next_batch()
                self.count = getattr(self, "count", 0) + 1
                with self.forward_scope():
                    loss = ((head(self.model(inputs)) - targets) ** 2).mean() / self.count
                self.backward(loss)
                self.update()
                second.step(*[1] * (kit.name == "mxnet"))
                getattr(second, "zero_grad", int)()
                self.log_image("inputs", np.zeros((2, 2)))

        trainer = trainer_for(kind=Own, work_dir=work_dir)
        for trainer.max_epochs in (1, 2):
            look(trainer)
            trainer.train()
        return kit.weights(kit.sequential(trainer.model, head))

    assert_same_bits(run("looked", lambda t: find_lr(t, **SHORT)), run("plain", lambda _: None))


@pytest.mark.needs("torch")
def test_sparse_gradients_and_a_parameter_outside_the_model():
    import torch

    model, scale = torch.nn.Embedding(4, 2, sparse=True), torch.nn.Parameter(torch.ones(()))
    for optimizer in (
        torch.optim.SparseAdam(model.parameters()),
        torch.optim.SGD([*model.parameters(), scale], 0.1),
    ):
        options = {"max_iters": 1, "loss_fn": lambda output: (scale * output**2).mean()}
        trainer = nt.Trainer(model, optimizer, None, [(np.arange(4),)], **options)
        losses = find_lr(trainer, **SHORT).losses
        assert losses[-1] < losses[0] and not optimizer.state
    assert scale.item() == 1 and scale.grad is None


def test_the_suggestion_trains_better_than_rates_30_times_off(kit, capsys):
    inputs, labels = load_digits(return_X_y=True)
    loader = nt.data.Loader(nt.data.ArrayDataset(inputs / 16, labels), 32, shuffle=True)

    def trainer_at(rate):
        options = {"max_iters": 60, "loss_fn": "cross_entropy", "work_dir": str(rate)}
        return nt.Trainer(kit.mlp((64, 32, 10)), nt.optim.Adam(rate), None, loader, **options)

    found, losses = find_lr(trainer_at(1e-3)), []
    assert not capsys.readouterr().out
    for factor in (1, 30, 1 / 30):
        (trainer := trainer_at(found.suggestion * factor)).train()
        losses.append(nt.evaluate(trainer.model, loader, "cross_entropy")["cross_entropy"])
    assert losses[0] < 0.4 < min(losses[1:])


def test_the_test_ends_where_the_loss_diverges(kit, trainer_for):
    found = find_lr(trainer_for(kit.linear(4, 2)), min_lr=1e-3, max_lr=1e9, num_updates=60)
    assert 1 < found.rates[-1] < 100 and "diverged" in str(found)


def test_what_the_result_says_and_draws():
    rates, noise = np.geomspace(1e-6, 1, 61), np.random.RandomState(0).randn(61) / 100
    dip = 2 - np.exp(-(np.log10(rates / 1e-2) ** 2) * 4) + noise
    found = RangeTest(rates.tolist(), [*dip[:-1], math.nan])
    assert 1e-3 < found.suggestion < 1e-2 / 3 and f"rate: {found.suggestion:g}." in str(found)
    lines = found.plot("curve.png").axes[0].lines
    assert lines[-1].get_xdata()[0] == found.suggestion and os.path.getsize("curve.png") > 5000
    flat = RangeTest(rates.tolist(), (2 + noise).tolist())
    assert flat.suggestion is None and "No suggestion" in str(flat) and flat.plot()
    assert "higher max_lr" in str(RangeTest(rates[:39].tolist(), dip[:39].tolist()))


def test_what_it_refuses(kit, trainer_for):
    class Silent(nt.Trainer):
        def train_one_iter(self):
            self.next_batch()

    with pytest.raises(UsageError, match="min_lr must lie"):
        find_lr(trainer_for(), min_lr=1, max_lr=0.1)
    with pytest.raises(DataError, match="runs only once"):
        find_lr(trainer_for(loader=iter(kit.batches())))
    with pytest.raises(UsageError, match="cannot see the loss"):
        find_lr(trainer_for(kind=Silent))
    with pytest.raises(NonFiniteError):
        find_lr(trainer_for(loader=[(x, y * np.nan) for x, y in kit.batches()]))
    (trainer := trainer_for()).register_hook(hook(after_iter=find_lr))
    with pytest.raises(UsageError, match="inside train"):
        trainer.train()


@pytest.mark.needs("torch")
def test_persistent_workers_keep_their_random_numbers():
    def next_pass(look):
        nt.set_random_seed(0)
        loader = kit.native_loader(
            full_run.Augmented(kit), 8, num_workers=1, persistent_workers=True
        )
        list(loader)
        look(nt.Trainer(kit.mlp(), nt.optim.SGD(0.1), None, loader, max_iters=1, loss_fn="mse"))
        return next(iter(loader))[0].tolist()

    kit = kit_for("torch")
    assert next_pass(lambda trainer: find_lr(trainer, **SHORT)) == next_pass(lambda _: None)


def test_models_behind_a_method_or_in_a_dict_are_left_as_they_were(kit, trainer_for):
    class Task:
        def __init__(self):
            self.teacher = kit.mlp(norm=True)

        def loss(self, model, batch):
            wanted = self.teacher(batch[0]) + others["second"](batch[0])
            return ((model(batch[0]) - wanted) ** 2).mean()

    task, others = Task(), {"second": kit.mlp(norm=True)}
    find_lr(trainer_for(loss_fn=None, step_fn=task.loss), num_updates=10)
    for model in (task.teacher, others["second"]):
        assert_same_bits(kit.weights(model), kit.weights(kit.mlp(norm=True)))
