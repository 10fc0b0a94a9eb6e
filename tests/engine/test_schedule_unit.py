"""Whether a schedule counts epochs or updates, where `by_epoch` is not given."""

import itertools

import pytest

import neutral_train as nt
from neutral_train import schedules
from neutral_train.errors import UsageError
from support import kit_for, rates_used, stop_after


@pytest.mark.parametrize(
    ("schedule", "limit", "by_epoch"),
    [  # An epoch has 20 batches.
        (schedules.Cosine(10), {"max_epochs": 10}, True),
        (schedules.Cosine(10), {"max_epochs": 30}, True),
        (schedules.Cosine(200), {"max_epochs": 10}, False),
        (schedules.Cosine(180), {"max_epochs": 10}, False),
        (schedules.Cosine(100), {"max_epochs": 10, "accumulate": 2}, False),
        (schedules.Cosine(200), {"max_epochs": 45}, True),  # A trial of a longer run.
        (schedules.Polynomial(90), {"max_iters": 90}, False),
        (schedules.Cosine(5), {"max_iters": 100}, True),
        (schedules.Step(30), {"max_epochs": 90}, True),
        (schedules.Step(30), {"max_epochs": 10}, True),
        (schedules.Step(3), {"max_iters": 15}, False),
        (schedules.MultiStep([1000, 1500]), {"max_epochs": 100}, False),
        (schedules.Exponential(0.95), {"max_epochs": 3}, True),
        (schedules.Exponential(0.9999), {"max_epochs": 10}, False),
        (schedules.Plateau(), {"max_epochs": 10}, True),
        (schedules.Plateau(), {"max_iters": 100}, False),
    ],
    ids=str,
)
def test_the_length_shows_the_unit(kit, trainer_for, schedule, limit, by_epoch):
    trainer = trainer_for(scheduler=schedule, loader=kit.batches(20), **limit)
    assert trainer.lr_scheduler.by_epoch is by_epoch


@pytest.mark.needs("torch")
@pytest.mark.parametrize(
    ("make", "by_epoch"),
    [
        (lambda s, o: s.OneCycleLR(o, 0.1, total_steps=200), False),
        (lambda s, o: s.OneCycleLR(o, 0.1, total_steps=10), True),
        (lambda s, o: s.CyclicLR(o, 0.01, 0.1, 15), False),
        (lambda s, o: s.CosineAnnealingLR(o, 200), False),
        (lambda s, o: s.CosineAnnealingLR(o, 10), True),
        (lambda s, o: s.StepLR(o, 3), True),
        (lambda s, o: s.MultiStepLR(o, [120, 160]), False),
        (lambda s, o: s.CosineAnnealingWarmRestarts(o, 5), True),
        (lambda s, o: s.LambdaLR(o, lambda epoch: 0.9**epoch), True),
        (lambda s, o: s.LambdaLR(o, lambda step: 1 - step / 200), False),
        (lambda s, o: s.LambdaLR(o, lambda step: min(1, (step + 1) / 40)), False),
        (lambda s, o: s.LambdaLR(o, lambda epoch: min(1, (epoch + 1) / 5)), True),
        (lambda s, o: s.LambdaLR(o, lambda epoch: ([1] * 11)[epoch]), True),
        (lambda s, o: s.LinearLR(o, 0.01, total_iters=40), False),
        (lambda s, o, steps=200: s.LambdaLR(o, lambda step: 1 - step / steps), False),
        (
            lambda s, o: s.SequentialLR(
                o, [s.LinearLR(o, 0.1, 1, 8), s.CosineAnnealingLR(o, 192)], [8]
            ),
            False,
        ),
        (
            lambda s, o: s.SequentialLR(
                o, [s.LinearLR(o, 0.1, 1, 2), s.CosineAnnealingLR(o, 8)], [2]
            ),
            True,
        ),
    ],
)
def test_pytorchs_schedulers(make, by_epoch):
    import torch

    model = (kit := kit_for("torch")).mlp()
    optimizer = kit.native_sgd(model, 0.1, 0.9)
    schedule = make(torch.optim.lr_scheduler, optimizer)
    trainer = nt.Trainer(model, optimizer, schedule, kit.batches(20), max_epochs=10)
    assert trainer.lr_scheduler.by_epoch is by_epoch


@pytest.mark.needs("mxnet")
def test_mxnets_and_gluoncvs_schedulers():
    kit = kit_for("mxnet")
    from gluoncv.utils import LRScheduler, LRSequential
    from mxnet.lr_scheduler import CosineScheduler, MultiFactorScheduler

    def by_epoch(schedule):
        parts = kit.mlp(), nt.optim.SGD(0.01), schedule, kit.batches(20)
        return nt.Trainer(*parts, max_epochs=10).lr_scheduler.by_epoch

    parts = [LRScheduler("linear", 0, 0.01, nepochs=n, iters_per_epoch=20) for n in (1, 9)]
    assert not any(map(by_epoch, [CosineScheduler(200), LRSequential(parts)]))
    assert not by_epoch(MultiFactorScheduler([100, 150]))
    assert by_epoch(CosineScheduler(10)) and by_epoch(MultiFactorScheduler([5, 8]))


def test_the_choice_is_logged_and_kept_when_the_limit_is_raised(trainer_for, capsys):
    def rates(epochs, stop=None):
        trainer = trainer_for(scheduler=schedules.Polynomial(6), max_epochs=epochs)
        used = rates_used(trainer)
        trainer.register_hook(stop_after(stop))
        trainer.train()
        return used

    assert rates(2, stop=2) + rates(6)[:3] == pytest.approx([(6 - n) / 60 for n in range(6)])
    assert capsys.readouterr().out.count("The schedule moves after each update") == 2


def test_a_schedule_that_would_hardly_move_is_refused_until_its_unit_is_given(trainer_for):
    with pytest.raises(UsageError, match=r"hardly move in this run of 2 epochs and 6 updates"):
        trainer_for(scheduler=schedules.Cosine(1000)).train()
    trainer = trainer_for(scheduler=schedules.Cosine(1000), by_epoch=True)
    trainer.train()
    assert trainer.cur_iter == 5


@pytest.mark.parametrize("by_epoch", [None, False])
@pytest.mark.parametrize("limit", [{"max_iters": 64}, {"max_epochs": 4}], ids=str)
@pytest.mark.parametrize("accumulate", [2, 8])
def test_a_length_in_batches_is_refused_under_accumulation(
    kit, trainer_for, by_epoch, limit, accumulate
):
    options = {"accumulate": accumulate, "by_epoch": by_epoch, **limit}
    with pytest.raises(UsageError, match=f"number of batches.* this run makes {64 // accumulate}"):
        trainer_for(scheduler=schedules.Cosine(64), loader=kit.batches(16), **options).train()


@pytest.mark.parametrize("warmup", [{"warmup_t": 4, "warmup_by_epoch": True}, {"warmup_t": 13}])
def test_a_plateau_starts_to_read_after_the_warmup(trainer_for, warmup):
    trainer = trainer_for(scheduler=schedules.Plateau(patience=1), max_epochs=8, **warmup)
    trainer.register_hook(nt.EvalHook(1, lambda: {"Eval Metric": 1.0}))
    rates = rates_used(trainer)
    trainer.train()
    assert rates[14::3] == pytest.approx([0.1, 0.1, 0.1, 0.01])


def test_a_stream_with_max_iters_gets_a_unit_only_where_it_is_plain(kit, trainer_for):
    def by_epoch(period):
        stream = itertools.cycle(kit.batches())
        trainer = trainer_for(scheduler=schedules.Step(period), loader=stream, max_iters=1000)
        return trainer.lr_scheduler.by_epoch

    assert (by_epoch(2), by_epoch(200)) == (True, False)
    with pytest.raises(UsageError, match="the data has no length"):
        by_epoch(30)


@pytest.mark.needs("mxnet")
@pytest.mark.parametrize("kit", ["mxnet"], indirect=True)
def test_an_mxnet_scheduler_must_not_contradict_the_optimizer(trainer_for):
    from mxnet.lr_scheduler import CosineScheduler

    with pytest.raises(UsageError, match=r"base rate 0\.5, and the optimizer has 0\.1"):
        trainer_for(scheduler=CosineScheduler(6, base_lr=0.5))
