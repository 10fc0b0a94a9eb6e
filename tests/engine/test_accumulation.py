import numpy as np
import pytest

import neutral_train as nt
from support import assert_close, assert_same_bits, checkpoint_names, hook, rates_used, stop_after


def joined(batches):
    return tuple(np.concatenate(parts) for parts in zip(*batches, strict=True))


def trained(kit, trainer_for, batches, native=False, **options):
    model = kit.mlp(dtype="float64")
    optimizer = kit.native_sgd(model, 0.5, 0.5) if native else nt.optim.SGD(0.5, 0.5)
    trainer_for(model, optimizer, loader=batches, **options).train(auto_resume=False)
    return kit.weights(model)


def test_a_scalar_and_a_per_sample_loss_give_the_same_update(kit, trainer_for):
    for native in (False, True):
        losses = [lambda o, y: ((o - y) ** 2).mean(), lambda o, y: ((o - y) ** 2).mean(axis=1)]
        scalar, vector = (trained(kit, trainer_for, None, native, loss_fn=each) for each in losses)
        assert_close(vector, scalar, 1e-14)


@pytest.mark.parametrize("native", [False, True])
def test_batches_of_8_8_8_and_3_equal_one_of_27(kit, trainer_for, native):
    x, y = kit.data(27, "float64")
    parts = [(x[start : start + 8], y[start : start + 8]) for start in range(0, 27, 8)]
    accumulated = trained(kit, trainer_for, parts, native, accumulate=4)
    assert_close(accumulated, trained(kit, trainer_for, [(x, y)], native), 1e-14)


@pytest.mark.parametrize("limit", ["epochs", "iterations", "stream"])
def test_the_short_last_window_is_stepped_at_full_weight(kit, trainer_for, limit):
    six = kit.batches(6, dtype="float64")
    stream = type("Stream", (), {"__iter__": lambda self: iter(six)})()
    options = {"max_iters": 6} if limit == "iterations" else {"max_epochs": 2}
    accumulated = trained(
        kit, trainer_for, stream if limit == "stream" else six, accumulate=4, **options
    )
    two = [joined(six[:4]), joined(six[4:])]
    epochs = options.get("max_epochs", 1)
    assert_close(accumulated, trained(kit, trainer_for, two, max_epochs=epochs), 1e-14)


@pytest.mark.parametrize("compiled", [False, True])
def test_accumulating_through_batch_norm_equals_separate_backward_passes(
    kit, trainer_for, compiled
):
    batches, by_hand = kit.batches(3), kit.mlp(norm=True)
    sums = {}
    for x, y in batches:
        fresh = kit.mlp(norm=True)
        for model in (fresh, by_hand):
            kit.backward(lambda m=model, x=x, y=y: ((m(kit.array(x)) - kit.array(y)) ** 2).mean())
        for name, gradient in kit.gradients(fresh).items():
            sums[name] = sums.get(name, 0) + kit.numpy(gradient) / 3
    expected = {name: value - sums.get(name, 0) for name, value in kit.weights(by_hand).items()}
    options = {"accumulate": 3, "max_epochs": 1, "compile": compiled and kit.name == "mxnet"}
    trainer = trainer_for(kit.mlp(norm=True), nt.optim.SGD(1.0), **options)
    trainer.train()
    assert_close(kit.weights(trainer.model), expected, 1e-5)


@pytest.mark.parametrize("native", [False, True])
def test_a_head_used_in_only_one_batch_of_the_window(kit, trainer_for, native):
    def forward(self, x):
        return self.head(x) if x.shape[0] == 2 else self.main(x)

    model = kit.module(forward, main=kit.linear(4, 1), head=kit.linear(4, 1))
    optimizer = kit.native_sgd(model, 1.0) if native else nt.optim.SGD(1.0)
    before = kit.weights(model)
    batches = [(np.ones((2, 4)),), (np.ones((6, 4)),)]
    options = {"accumulate": 2, "max_epochs": 1, "loss_fn": lambda output: output}
    trainer_for(model, optimizer, loader=batches, **options).train()
    moved = {name: (before[name] - after).mean() for name, after in kit.weights(model).items()}
    assert (moved["head.bias"], moved["main.bias"]) == pytest.approx((0.25, 0.75))


def test_schedules_and_after_backward_count_updates(kit, trainer_for):
    options = {"by_epoch": False, "warmup_t": 2, "accumulate": 2, "max_iters": 7}
    trainer, updates = trainer_for(scheduler=nt.schedules.Exponential(0.5), **options), []
    rates = rates_used(trainer)
    trainer.register_hook(hook(after_backward=lambda t: updates.append(t.cur_iter)))
    trainer.train()
    assert rates == [0, 0, 0.05, 0.05, 0.025, 0.025, 0.0125]
    assert updates == [1, 3, 5, 6]


def test_a_save_or_a_stop_inside_a_window_waits_for_its_update(kit, trainer_for):
    options = {"accumulate": 3, "max_iters": 12, "checkpoint_period": 4}
    whole = trainer_for(work_dir="whole", **options)
    whole.train()
    first = trainer_for(**options)
    first.register_hook(hook(after_iter=lambda t: t.cur_iter or t.save_checkpoint("mine")))
    first.register_hook(stop_after(6))
    first.train()
    assert checkpoint_names() == ["iter_5.safetensors", "iter_8.safetensors", "mine"]
    resumed = trainer_for(**options)
    resumed.train("work_dir/checkpoints/mine")
    assert resumed.start_iter == 3
    assert_same_bits(kit.weights(resumed.model), kit.weights(whole.model))


def test_automatic_warmup_aims_at_the_rate_after_so_many_updates(kit, trainer_for):
    options = {"warmup_t": 4, "warmup_mode": "auto", "warmup_factor": 0, "max_epochs": 3}
    trainer = trainer_for(
        None, None, nt.schedules.Step(1, 0.5), kit.batches(4), accumulate=2, **options
    )
    rates = rates_used(trainer)
    trainer.train()
    assert rates[::2] == pytest.approx([0, 0.025 / 4, 0.025 / 2, 0.025 * 3 / 4, 0.025, 0.025])
