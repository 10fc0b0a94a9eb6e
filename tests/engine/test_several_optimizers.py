"""Several optimizers: together in the Trainer's step, or in turns in the user's."""

import numpy as np
import pytest

import neutral_train as nt
from neutral_train.errors import CheckpointError, NonFiniteError, UsageError
from support import assert_close, assert_same_bits, gan, hook, jsonl_points, stop_after


def halves(kit, model):
    return [kit.native_sgd(model[0], 0.1, 0.9), kit.native_adam(model[2], 0.01)]


def plain_update(kit, model, optimizers, compute):
    if kit.name == "torch":
        model.zero_grad()
    kit.backward(compute)
    for optimizer in optimizers:
        optimizer.step() if kit.name == "torch" else optimizer.step(1)


def arrays(kit, batch):
    return [kit.array(part) for part in batch]


def test_two_optimizers_with_their_schedules_equal_a_plain_loop_also_when_resumed(kit, trainer_for):
    def train(*hooks):
        model, schedules = kit.mlp(), [nt.schedules.Exponential(0.5), nt.schedules.Step(2, 0.25)]
        trainer = trainer_for(model, halves(kit, model), schedules, max_epochs=3, log_period=1)
        trainer.register_hooks(hooks)
        trainer.train()
        return trainer

    train(stop_after(3))
    trainer, model, rates = train(), kit.mlp(), []
    optimizers = halves(kit, model)
    for epoch in range(3):
        for optimizer, rate in zip(
            optimizers, (0.1 * 0.5**epoch, 0.01 * 0.25 ** (epoch // 2)), strict=True
        ):
            kit.set_rate(optimizer, rate)
        for inputs, targets in (arrays(kit, batch) for batch in kit.batches()):
            plain_update(kit, model, optimizers, lambda: ((model(inputs) - targets) ** 2).mean())  # noqa: B023
            rates.append(rate)
    assert_close(kit.weights(trainer.model), kit.weights(model), 1e-6)
    assert [rate for _, rate in jsonl_points()["lr/optimizer1"]] == pytest.approx(rates)
    assert trainer.start_iter == 4 and len(trainer.optimizer) == len(trainer.lr_scheduler) == 2


def test_each_groups_rate_is_logged(kit, trainer_for):
    trainer_for(optimizer=nt.optim.SGD(0.1, groups={"2": {"lr_mult": 0.5}})).train()
    rates = {name: points[-1][1] for name, points in jsonl_points().items() if "lr" in name}
    assert rates == {"lr": 0.1, "lr/group1": 0.05}


@pytest.mark.parametrize("accumulate", [1, 2])
def test_they_are_clipped_together(kit, trainer_for, accumulate):
    model, whole, options = kit.mlp(), kit.mlp(), {"clip_grad_norm": 0.1, "accumulate": accumulate}
    trainer_for(model, [kit.native_sgd(model[n], 0.1) for n in (0, 2)], **options).train()
    trainer_for(whole, kit.native_sgd(whole, 0.1), work_dir="whole", **options).train()
    assert_close(kit.weights(model), kit.weights(whole), 1e-6)


def test_diagnose_knows_both(kit, trainer_for):
    findings = nt.debug.diagnose(trainer_for(model := kit.mlp(), halves(kit, model))).findings
    assert [finding for finding in findings if finding.check == "optimizer"] == []


def test_a_bad_gradient_of_one_stops_both(kit, trainer_for):
    def spoil(trainer):
        kit.gradients(model)["2.bias"][:] = np.nan

    trainer = trainer_for(model := kit.mlp(), halves(kit, model))
    trainer.register_hook(hook(after_backward=spoil))
    with pytest.raises(NonFiniteError, match="gradient of"):
        trainer.train()
    assert_same_bits(kit.weights(model), kit.weights(kit.mlp()))


def test_lists_that_cannot_work_are_refused(kit, trainer_for):
    model = kit.mlp()
    first, second = halves(kit, model)
    for optimizers, schedule, message in [
        ([first, kit.native_sgd(model, 0.1)], None, r"0 and 1 both hold .*0\.weight"),
        ([first, nt.optim.SGD(0.1)], None, "trains the whole model"),
        ([first, second], kit.native_step_schedule(first, 1, 0.5), "one for each optimizer"),
        (first, [None, None], "one for each optimizer"),
        ([], None, "empty"),
    ]:
        with pytest.raises(UsageError, match=message):
            trainer_for(model, optimizers, schedule)


def test_the_second_optimizer_is_part_of_the_experiment_and_of_the_file(kit, trainer_for):
    def build(rate, count=2):
        model = kit.mlp()
        both = [kit.native_sgd(model[0], 0.1), kit.native_sgd(model[2], rate)]
        return trainer_for(model, both[:count])

    (first := build(0.1)).register_hook(stop_after(1))
    first.train()
    with pytest.raises(UsageError, match=r"learning rate#2.* was 0.1 and is now 0.2"):
        build(0.2).train()
    with pytest.raises(CheckpointError, match="number of optimizers is 2"):
        build(0.1, count=1).train("work_dir")


def test_their_momenta_cross_to_the_other_backend(sides):
    def train(kit, epochs, work_dir):
        model = kit.mlp()
        optimizers = [kit.native_sgd(model[n], rate, 0.9) for n, rate in ((0, 0.1), (2, 0.01))]
        options = {"max_epochs": epochs, "loss_fn": "mse", "work_dir": work_dir}
        nt.Trainer(model, optimizers, None, kit.batches(), **options).train()
        return kit.weights(model)

    first, second = sides.kits
    train(first, 1, "parts")
    assert_close(train(second, 2, "parts"), train(first, 2, "whole"), 1e-5)


def plain_gan(kit, batches, accumulate=1, generator_period=1):
    """The generator meets the critic as it is then: updated only after a window's last batch."""
    model, optimizers = gan.build(kit, "float64")
    parts = model.generator, model.critic
    sums, counts = [{}, {}], [0, 0]

    def take_turn(n, compute, size, is_last):
        if compute is not None:
            if kit.name == "torch":
                model.zero_grad()
            kit.backward(compute)
            for name, gradient in kit.gradients(parts[n]).items():
                sums[n][name] = sums[n].get(name, 0) + size * gradient
            counts[n] += size
        if is_last and counts[n]:
            for name, gradient in kit.gradients(parts[n]).items():
                gradient[:] = sums[n][name] / counts[n]
            optimizers[n].step() if kit.name == "torch" else optimizers[n].step(1)
            sums[n], counts[n] = {}, 0

    for index, batch in enumerate(batches):
        (noise, real), is_last = arrays(kit, batch), (index + 1) % accumulate == 0
        for_critic = lambda: gan.critic_loss(model, real, model.generator(noise))  # noqa: B023, E731
        for_generator = lambda: gan.generator_loss(model, model.generator(noise))  # noqa: B023, E731
        is_due = index % generator_period == 0
        take_turn(1, for_critic, len(real), is_last)
        if not is_due:
            kit.backward(for_generator)  # Only so that there are gradients to overwrite.
        take_turn(0, for_generator if is_due else None, len(real), is_last)
    return kit.weights(model)


@pytest.mark.parametrize(("accumulate", "period"), [(1, 1), (1, 3), (2, 1), (3, 2), (2, 4)])
def test_a_gan_equals_a_plain_loop(kit, trainer_for, accumulate, period):
    whole = kit.batches(6, dtype="float64")
    batches = [(x[: 3 + n], y[: 3 + n]) for n, (x, y) in enumerate(whole)]
    options = {"kind": gan.GanTrainer, "max_epochs": 1, "accumulate": accumulate, "loss_fn": None}
    trainer = trainer_for(*gan.build(kit, "float64"), None, batches, **options)
    trainer.generator_period = period
    trainer.train()
    assert_close(kit.weights(trainer.model), plain_gan(kit, batches, accumulate, period), 1e-9)


@pytest.mark.needs("torch")
@pytest.mark.parametrize("kit", ["torch"], indirect=True)
@pytest.mark.parametrize("low_type", ["float16", "bfloat16"])
def test_a_gan_in_mixed_precision_equals_pytorchs_recipe(kit, trainer_for, low_type):
    import torch

    options = {"enable_amp": True, "amp_dtype": low_type, "clip_grad_norm": 0.5, "max_epochs": 4}
    trainer = trainer_for(*gan.build(kit), kind=gan.GanTrainer, **options)
    trainer.train()

    model, optimizers = gan.build(kit)
    scaler = torch.amp.GradScaler("cpu", enabled=low_type == "float16")

    def update(optimizer, loss):
        optimizer.zero_grad()
        scaler.scale(loss).backward()
        scaler.unscale_(optimizer)
        torch.nn.utils.clip_grad_norm_(optimizer.param_groups[0]["params"], 0.5)
        scaler.step(optimizer)

    for noise, real in (arrays(kit, batch) for batch in 4 * kit.batches()):
        with torch.autocast("cpu", getattr(torch, low_type)):
            fake = model.generator(noise)
            loss = gan.critic_loss(model, real, fake)
        update(optimizers[1], loss)
        with torch.autocast("cpu", getattr(torch, low_type)):
            loss = gan.generator_loss(model, fake)
        update(optimizers[0], loss)
        scaler.update()
    assert_same_bits(kit.weights(trainer.model), kit.weights(model))
    assert (trainer.run_state.guard.num_skipped > 0) == (low_type == "float16")


@pytest.mark.parametrize("accumulate", [1, 2])
def test_a_gan_in_mixed_precision_resumes_exactly(kit, trainer_for, accumulate):
    def train(work_dir, *hooks):
        options = {"enable_amp": True, "amp_dtype": "float16", "accumulate": accumulate}
        options |= {"kind": gan.GanTrainer, "max_epochs": 5, "work_dir": work_dir, "log_period": 1}
        trainer = trainer_for(*gan.build(kit), nt.schedules.Cosine(), **options)
        trainer.register_hooks(hooks)
        trainer.train()
        return kit.weights(trainer.model)

    train("parts", stop_after(7))
    assert_same_bits(train("parts"), train("whole"))
    points = {name: np.array(each)[:, 1] for name, each in jsonl_points("whole").items()}
    np.testing.assert_allclose(points["total_loss"], points["critic"] + points["generator"])


def test_one_backward_pass_serves_two_updates(kit, trainer_for):
    class OneByOne(nt.Trainer):
        def update(self, optimizer=None, closure=None):
            for each in self.optimizer:
                super().update(each)

    options = {"accumulate": 2, "enable_amp": True, "amp_dtype": "bfloat16"}
    first, second = kit.mlp(), kit.mlp()
    trainer_for(first, halves(kit, first), kind=OneByOne, **options).train()
    trainer_for(second, halves(kit, second), work_dir="together", **options).train()
    assert_same_bits(kit.weights(first), kit.weights(second))


def test_skipping_gives_up_although_the_other_optimizer_does_well(kit, trainer_for, monkeypatch):
    monkeypatch.setattr(gan, "generator_loss", lambda model, fake: fake.mean() * np.nan)
    options = {"kind": gan.GanTrainer, "on_nonfinite": "skip", "max_iters": 99, "accumulate": 2}
    trainer = trainer_for(*gan.build(kit), **options)
    with pytest.raises(NonFiniteError, match=r"At iteration 49.*25 skipped"):
        trainer.train()
    start = gan.build(kit)[0]
    assert_same_bits(kit.weights(trainer.model.generator), kit.weights(start.generator))
    assert np.abs(
        kit.weights(trainer.model.critic)["0.bias"] - kit.weights(start.critic)["0.bias"]
    ).max()
