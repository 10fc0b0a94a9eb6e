"""`max_updates`, and schedules that take the run's length."""

import math

import pytest

import neutral_train as nt
from neutral_train.errors import UsageError
from support import assert_same_bits, checkpoint_names, hook, rates_used, stop_after


def cosine(length):
    return [0.05 * (1 + math.cos(math.pi * t / length)) for t in range(length)]


def test_max_updates_counts_updates_also_when_accumulate_changes(kit, trainer_for):
    (trainer := trainer_for(max_updates=4, accumulate=2)).train()
    (by_iters := trainer_for(max_iters=8, accumulate=2, work_dir="iters")).train()
    assert_same_bits(kit.weights(trainer.model), kit.weights(by_iters.model))

    (again := trainer_for(max_updates=4, accumulate=2, max_time=5)).load_checkpoint("work_dir")
    assert again.run_state.progress.is_finished
    longer, updates = trainer_for(max_updates=6, accumulate=3), []
    longer.register_hook(hook(after_update=lambda t: updates.append(t.cur_iter)))
    longer.train("work_dir")
    assert (updates, longer.max_iters, longer.max_updates) == ([10, 13], 14, 6)


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"max_epochs": 3}, [rate for rate in cosine(3) for _ in range(3)]),
        ({"max_epochs": 3, "by_epoch": False}, cosine(9)),
        ({"max_epochs": 1}, cosine(3)),
        ({"max_iters": 7}, cosine(7)),
        ({"max_iters": 6, "by_epoch": True}, [rate for rate in cosine(2) for _ in range(3)]),
        ({"max_updates": 4, "accumulate": 2}, [rate for rate in cosine(4) for _ in range(2)]),
        (
            {"max_iters": 6, "warmup_t": 2, "warmup_mode": "auto"},
            [0, cosine(6)[2] / 2, *cosine(6)[2:]],
        ),
    ],
    ids=lambda value: str(value) if isinstance(value, dict) else "",
)
def test_a_schedule_without_a_length_takes_the_runs(trainer_for, options, expected):
    rates = []
    for hooks in ([stop_after(1)], []):
        trainer = trainer_for(scheduler=nt.schedules.Cosine(), **options)
        trainer.register_hooks(hooks)
        used = rates_used(trainer)
        trainer.train()
        rates += used
    assert rates == pytest.approx(expected)


def test_that_length_follows_a_raised_limit(trainer_for):
    (trainer := trainer_for(scheduler=nt.schedules.Polynomial(), max_iters=2)).train()
    trainer.max_iters, rates = 5, rates_used(trainer)
    trainer.train()
    assert rates == pytest.approx([0.06, 0.04, 0.02])


def test_a_gradual_warmup_leaves_it_the_rest_of_the_run(kit, trainer_for):
    optimizer = kit.native_sgd(model := kit.mlp(), 0.1)
    warmup = nt.GradualWarmupScheduler(optimizer, 1, 2, nt.schedules.Cosine())
    rates = rates_used(trainer := trainer_for(model, optimizer, warmup, max_epochs=5))
    trainer.train()
    assert rates[::3] == pytest.approx([0, 0.05, *cosine(3)])


def test_without_a_run_of_known_length_it_is_refused(kit, trainer_for):
    class Stream:
        def __iter__(self):
            return iter(kit.batches())

    with pytest.raises(UsageError, match="no length"):
        trainer_for(None, None, nt.schedules.Cosine(), Stream(), by_epoch=False).train()
    with pytest.raises(UsageError, match="no length"):
        nt.LRWarmupScheduler(nt.schedules.Cosine(), optimizer=nt.optim.SGD(1)).epoch_update()
    with pytest.raises(UsageError, match="Give t_max"):
        nt.schedules.Cosine().rate(1, 1)


def test_under_max_updates_periods_count_updates(trainer_for):
    trainer, seen = trainer_for(max_updates=5, accumulate=2, checkpoint_period=3), []
    trainer.register_hook(nt.EvalHook(2, lambda: seen.append(trainer.cur_iter)))
    trainer.train()
    assert seen == [3, 7, 9]
    assert checkpoint_names() == ["iter_5.safetensors", "iter_9.safetensors"]
