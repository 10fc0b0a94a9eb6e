import copy
import itertools
import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import neutral_train as nt
from neutral_train import schedules
from neutral_train.errors import UsageError
from support import hook, kit_for, rates_used, stop_after

BASES, EPOCHS, EPOCH_LEN = (0.2, 0.6), 5, 3
CURVES = {
    "step": lambda base, t: base * 0.5 ** (t // 2),
    "cosine": lambda base, t: base * (1 + math.cos(math.pi * t / 15)) / 2,
}
WARMUPS = [
    {"by_epoch": by_epoch, "warmup_by_epoch": warm_by_epoch, "warmup_t": t, "warmup_mode": mode}
    for (by_epoch, warm_by_epoch, t), mode in itertools.product(
        [(True, True, 3), (True, False, 7), (True, False, 6), (False, False, 7), (False, True, 2)],
        ["fix", "factor", "auto"],
    )
]


def by_formula(curve, base, iteration, by_epoch, warmup_by_epoch, warmup_t, warmup_mode):
    def regular(at):
        return curve(base, at // EPOCH_LEN if by_epoch else at)

    a = (iteration // EPOCH_LEN if warmup_by_epoch else iteration) / warmup_t
    if a >= 1:
        return regular(iteration)
    end = regular(warmup_t * EPOCH_LEN if warmup_by_epoch else warmup_t)
    return {
        "fix": (1 - a) * 0.03 + a * base,
        "factor": regular(iteration) * ((1 - a) * 0.25 + a),
        "auto": (1 - a) * 0.25 * base + a * end,
    }[warmup_mode]


def torch_optimizer(bases=BASES):
    import torch

    return torch.optim.SGD([{"params": [torch.zeros(1)], "lr": base} for base in bases])


def rates_of(optimizer):
    return [group["lr"] for group in optimizer.param_groups]


def neutral(curve):
    return schedules.Step(2, 0.5) if curve == "step" else schedules.Cosine(15)


@pytest.mark.needs("torch")
@pytest.mark.parametrize("source", ["torch", "neutral"])
@pytest.mark.parametrize("curve", CURVES)
def test_warmup_follows_its_formula_and_survives_reloading(curve, source):
    from torch.optim.lr_scheduler import CosineAnnealingLR, StepLR

    def build(warmup):
        optimizer = torch_optimizer()
        options = {"epoch_len": EPOCH_LEN, "warmup_init_lr": 0.03, "warmup_factor": 0.25, **warmup}
        if source == "neutral":
            return optimizer, nt.LRWarmupScheduler(neutral(curve), **options, optimizer=optimizer)
        inner = StepLR(optimizer, 2, 0.5) if curve == "step" else CosineAnnealingLR(optimizer, 15)
        return optimizer, nt.LRWarmupScheduler(inner, **options)

    for warmup, reloading in itertools.product(WARMUPS, [False, True]):
        optimizer, scheduler = build(warmup)
        for iteration in range(EPOCHS * EPOCH_LEN):
            if reloading:
                state = scheduler.state_dict()
                optimizer, scheduler = build(warmup)
                scheduler.load_state_dict(state)
            expected = [by_formula(CURVES[curve], base, iteration, **warmup) for base in BASES]
            assert rates_of(optimizer) == pytest.approx(expected, abs=1e-12), (warmup, iteration)
            scheduler.iter_update()
            if (iteration + 1) % EPOCH_LEN == 0:
                scheduler.epoch_update()
        assert (scheduler.last_iter, scheduler.last_epoch) == (15, 5)


@pytest.mark.parametrize("source", ["native", "neutral"])
def test_the_trainer_uses_those_rates(kit, trainer_for, source):
    for warmup in WARMUPS:
        model = kit.mlp()
        optimizer = kit.native_sgd(model, 0.2)
        native = source == "native"
        schedule = kit.native_step_schedule(optimizer, 2, 0.5) if native else neutral("step")
        options = {"warmup_init_lr": 0.03, "warmup_factor": 0.25, "checkpoint_period": 0}
        trainer = trainer_for(model, optimizer, schedule, max_epochs=EPOCHS, **options, **warmup)
        rates = rates_used(trainer)
        trainer.train(auto_resume=False)
        expected = [by_formula(CURVES["step"], 0.2, n, **warmup) for n in range(15)]
        assert rates == pytest.approx(expected, abs=1e-12), warmup


@pytest.mark.parametrize("native", [False, True])
def test_the_first_update_uses_the_warmup_rate(kit, trainer_for, native):
    model = kit.linear(4, 2, "float64")
    before = kit.weights(model)["bias"]
    optimizer = kit.native_sgd(model, 0.1) if native else nt.optim.SGD(0.1)
    options = {"warmup_t": 10, "warmup_init_lr": 1e-5, "loss_fn": lambda out, _: out.sum(axis=1)}
    trainer_for(model, optimizer, max_iters=1, **options).train()
    np.testing.assert_allclose(before - kit.weights(model)["bias"], 1e-5, rtol=1e-6)


@pytest.mark.parametrize("warmup_by_epoch", [False, True])
def test_the_shortest_warmup_from_an_integer_zero(kit, trainer_for, warmup_by_epoch):
    options = {"warmup_t": 1, "warmup_init_lr": 0, "warmup_by_epoch": warmup_by_epoch}
    trainer = trainer_for(
        scheduler=schedules.Step(2, 0.5), loader=kit.batches(1), max_epochs=4, **options
    )
    rates = rates_used(trainer)
    trainer.train()
    assert rates == [0.0, 0.1, 0.05, 0.05]


@pytest.mark.parametrize("source", ["native", "neutral", "spec"])
def test_gradual_warmup_has_no_dip_at_the_hand_over(kit, trainer_for, source):
    rates = []
    for stop in (2, 6, None):
        model = kit.mlp()
        optimizer = nt.optim.SGD(0.01) if source == "spec" else kit.native_sgd(model, 0.01)
        native = source == "native"
        after = kit.native_step_schedule(optimizer, 2, 0.5) if native else schedules.Step(2, 0.5)
        scheduler = nt.GradualWarmupScheduler(optimizer, 10, 5, after)
        trainer = trainer_for(model, optimizer, scheduler, kit.batches(1), max_epochs=10)
        used = rates_used(trainer)
        trainer.register_hook(stop_after(stop))
        trainer.train()
        rates += used
    assert rates == pytest.approx([0.01, 0.028, 0.046, 0.064, 0.082, 0.1, 0.1, 0.05, 0.05, 0.025])


def test_gradual_warmup_on_its_own(kit):
    optimizer = kit.native_sgd(kit.mlp(), 0.4)
    scheduler = nt.GradualWarmupScheduler(optimizer, 1, 2, schedules.Plateau(patience=0))
    rates = [scheduler.get_last_lr()[0]]
    for loss in (9, 9, 5, 6, 4):
        scheduler.step(metrics=loss)
        rates.append(scheduler.get_last_lr()[0])
    assert rates == pytest.approx([0, 0.2, 0.4, 0.4, 0.04, 0.04])
    scheduler.step(epoch=1)
    assert (scheduler.last_epoch, scheduler.get_last_lr()) == (1, [0.2])


@pytest.mark.needs("torch")
@pytest.mark.parametrize(
    ("ours", "name", "arguments"),
    [
        (schedules.Step(3, 0.7), "StepLR", (3, 0.7)),
        (schedules.MultiStep([2, 5, 5], 0.3), "MultiStepLR", ([2, 5, 5], 0.3)),
        (schedules.Cosine(9, 0.01), "CosineAnnealingLR", (9, 0.01)),
        (schedules.Polynomial(8, 0.9), "PolynomialLR", (8, 0.9)),
        (schedules.Exponential(0.9), "ExponentialLR", (0.9,)),
        (schedules.Constant(), "ConstantLR", (1.0,)),
    ],
)
def test_neutral_schedules_equal_pytorchs(ours, name, arguments):
    import torch

    optimizer = torch_optimizer()
    theirs = getattr(torch.optim.lr_scheduler, name)(optimizer, *arguments)
    for t in range(20):
        expected = rates_of(optimizer)
        assert [ours.rate(base, t) for base in BASES] == pytest.approx(expected, abs=1e-12)
        optimizer.step()
        theirs.step()


@pytest.mark.needs("torch")
@given(
    readings=st.lists(st.floats(-2, 2) | st.just(math.nan), max_size=25),
    settings=st.fixed_dictionaries(
        {
            "mode": st.sampled_from(["min", "max"]),
            "patience": st.integers(0, 2),
            "cooldown": st.integers(0, 2),
            "threshold": st.sampled_from([0.0, 0.2]),
            "threshold_mode": st.sampled_from(["rel", "abs"]),
            "min_lr": st.sampled_from([0.0, 0.01]),
        }
    ),
)
def test_plateau_equals_pytorchs(readings, settings):
    from torch.optim.lr_scheduler import ReduceLROnPlateau

    plain, wrapped, ours = torch_optimizer(), torch_optimizer(), torch_optimizer()
    reference = ReduceLROnPlateau(plain, **settings)
    drivers = [
        nt.LRWarmupScheduler(ReduceLROnPlateau(wrapped, **settings)),
        nt.LRWarmupScheduler(schedules.Plateau(**settings), optimizer=ours),
    ]
    for reading in readings:
        reference.step(reading)
        for driver in drivers:
            driver.epoch_update(reading)
            driver.load_state_dict(copy.deepcopy(driver.state_dict()))
        assert rates_of(ours) == rates_of(wrapped) == rates_of(plain)


def test_plateau_counts_each_evaluation_once(kit, trainer_for):
    plateau = schedules.Plateau(factor=0.5, patience=0)
    trainer = trainer_for(scheduler=plateau, loader=kit.batches(1), max_epochs=7)
    trainer.register_hook(nt.EvalHook(2, lambda: {"Eval Metric": 1.0}))
    rates = rates_used(trainer)
    trainer.train()
    assert rates == [0.1] * 4 + [0.05] * 2 + [0.025]


def test_a_plateau_with_no_metric_is_refused(trainer_for):
    trainer = trainer_for(scheduler=schedules.Plateau())
    trainer.register_hook(nt.EvalHook(1, lambda: {"eval_metric": 1.0}))
    with pytest.raises(nt.errors.UsageError, match="Did you mean 'eval_metric'"):
        trainer.train()


def test_a_rate_set_by_a_hook_lasts_and_is_resumed(kit, trainer_for):
    first = trainer_for(max_epochs=1)
    first.register_hook(hook(after_epoch=lambda t: kit.set_rate(t.optimizer, 0.007)))
    first.train()
    second = trainer_for(max_epochs=3)
    rates = rates_used(second)
    second.train()
    assert rates == [0.007] * 6


@pytest.mark.parametrize("native", [False, True])
@pytest.mark.parametrize("stop", [1, 7])
def test_a_new_trainer_resumes_on_the_same_optimizer_and_scheduler(kit, trainer_for, native, stop):
    model = kit.mlp()
    optimizer = kit.native_sgd(model, 0.4)
    scheduler = kit.native_step_schedule(optimizer, 1, 0.5) if native else schedules.Step(1, 0.5)
    rates = []
    for last in (stop, None):
        options = {"warmup_t": 4, "max_epochs": 4}
        trainer = trainer_for(model, optimizer, scheduler, **options)
        used = rates_used(trainer)
        trainer.register_hook(stop_after(last))
        trainer.train()
        rates += used
    assert rates == pytest.approx([0, 0.1, 0.2, 0.3, 0.2, 0.2] + [0.1] * 3 + [0.05] * 3)


@pytest.mark.needs("torch")
def test_one_cycle_with_a_look_ahead_keeps_rate_and_momentum():
    from torch.optim.lr_scheduler import OneCycleLR

    plain, wrapped = torch_optimizer(), torch_optimizer()
    reference = OneCycleLR(plain, 1.0, total_steps=12)
    options = {"by_epoch": False, "warmup_t": 2, "warmup_mode": "auto", "warmup_factor": 0.1}
    scheduler = nt.LRWarmupScheduler(OneCycleLR(wrapped, 1.0, total_steps=12), **options)
    for t in range(12):
        assert wrapped.param_groups[0]["momentum"] == plain.param_groups[0]["momentum"]
        assert (rates_of(wrapped) == rates_of(plain)) == (t >= 2)
        plain.step()
        reference.step()
        scheduler.iter_update()
    with pytest.raises(UsageError, match="total_steps"):
        scheduler.iter_update()


@pytest.mark.needs("mxnet")
def test_gluoncv_schedulers_run_as_they_do_inside_an_optimizer():
    kit = kit_for("mxnet")
    from gluoncv.utils import LRScheduler, LRSequential

    def schedule():
        rise = LRScheduler("linear", base_lr=0, target_lr=0.2, niters=4)
        return LRSequential([rise, LRScheduler("cosine", base_lr=0.2, niters=6)])

    options = {"max_epochs": 3, "by_epoch": False, "loss_fn": "mse"}
    trainer = nt.Trainer(kit.mlp(), nt.optim.SGD(0.2), schedule(), kit.batches(), **options)
    rates = rates_used(trainer)
    trainer.train()
    assert rates == [schedule()(update) for update in range(1, 10)]


@pytest.mark.needs("torch")
def test_a_scheduler_of_another_optimizer_is_refused(trainer_for):
    from torch.optim.lr_scheduler import StepLR

    with pytest.raises(UsageError, match="made for another optimizer"):
        trainer_for(scheduler=StepLR(torch_optimizer(), 1))


def test_a_warmup_scheduler_can_be_given_to_the_trainer(trainer_for):
    warmup = nt.LRWarmupScheduler(schedules.Constant(), warmup_t=2, warmup_init_lr=0)
    trainer = trainer_for(scheduler=warmup, max_epochs=1)
    rates = rates_used(trainer)
    trainer.train()
    assert rates == [0, 0.05, 0.1]
    assert trainer.lr_scheduler is warmup


def test_a_warmup_needs_its_starting_point():
    with pytest.raises(UsageError, match="needs warmup_factor"):
        nt.LRWarmupScheduler(None, warmup_t=3, warmup_mode="auto")


def test_a_second_run_on_the_same_optimizer_starts_its_schedule_over(kit, trainer_for):
    model = kit.mlp()
    optimizer = kit.native_sgd(model, 0.1)
    for name in "ab":
        trainer = trainer_for(model, optimizer, schedules.Cosine(2), work_dir=name)
        rates = rates_used(trainer)
        trainer.train()
        assert rates == pytest.approx([0.1] * 3 + [0.05] * 3)


@pytest.mark.needs("mxnet")
def test_a_scheduler_inside_a_gluon_trainer_takes_warmup_and_works_afterwards():
    kit = kit_for("mxnet")
    import mxnet as mx

    model, rates = kit.mlp(), []
    settings = {"lr_scheduler": mx.lr_scheduler.FactorScheduler(1, 0.5, base_lr=1.0)}
    optimizer = mx.gluon.Trainer(model.collect_params(), "sgd", settings)
    for limit in (3, 4):
        options = {"max_iters": limit, "warmup_t": 2, "loss_fn": "mse"}
        trainer = nt.Trainer(model, optimizer, None, kit.batches(), **options)
        used = rates_used(trainer)
        trainer.train()
        rates += used
    kit.backward(lambda: model(kit.array(kit.data()[0])))
    optimizer.step(1)
    assert [*rates, optimizer.learning_rate] == [0, 0.5, 0.25, 0.125, 0.0625]
