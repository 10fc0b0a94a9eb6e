"""When an EvalHook runs, and what follows from its scores."""

import numpy as np
import pytest

import neutral_train as nt
from neutral_train.errors import UsageError
from support import assert_same_bits, hook, jsonl_points, stop_after


# An epoch has five batches, and an update two.
@pytest.mark.parametrize(
    ("limit", "period", "unit", "iterations"),
    [
        ({"max_epochs": 3}, 2, "update", [3, 6, 9, 13, 14]),
        ({"max_epochs": 3}, 0, "update", [14]),
        ({"max_epochs": 3}, 2, "epoch", [9, 14]),
        ({"max_iters": 13}, 3, "update", [5, 11, 12]),
        ({"max_iters": 13}, 1, "epoch", [4, 9, 12]),
        ({"max_iters": 13}, 6, None, [5, 11, 12]),
    ],
)
def test_each_score_is_logged_once_at_its_step(kit, trainer_for, limit, period, unit, iterations):
    for stop in (stop_after(6), None):
        trainer = trainer_for(loader=kit.batches(5), accumulate=2, log_period=4, **limit)
        score = lambda t=trainer: {"at": t.cur_iter}  # noqa: E731
        trainer.register_hooks([nt.EvalHook(period, score, unit=unit, prefix="test/"), stop])
        trainer.train()
    assert jsonl_points()["test/at"] == [(n, n) for n in iterations]


def test_the_best_and_early_stopping_judge_each_score_within_an_epoch(kit, trainer_for):
    trainer, scores, weights = trainer_for(loader=kit.batches(20)), [3, 1, 2, 2, 0], []

    def evaluate():
        weights.append(kit.weights(trainer.model))
        return {"error": scores[len(weights) - 1]}

    trainer.register_hook(nt.EvalHook(2, evaluate, unit="update"))
    trainer.register_hook(nt.BestCheckpointHook("error", "min"))
    trainer.register_hook(nt.EarlyStoppingHook("error", "min", patience=2))
    trainer.train()
    assert trainer.cur_iter == 7
    nt.load_weights(best := kit.mlp(), "work_dir/checkpoints/best.safetensors")
    assert_same_bits(kit.weights(best), weights[1])


def test_a_vector_is_logged_by_element(kit, trainer_for):
    scores = {"a": kit.array(np.float32([1, 2])), "b": [3, 4], "c": np.float32([5])}
    trainer = trainer_for(max_epochs=1)
    trainer.register_hook(nt.EvalHook(1, lambda: scores))
    trainer.train()
    logged = {name: points[0][1] for name, points in jsonl_points().items() if name[0] in "abc"}
    assert logged == {"a/0": 1, "a/1": 2, "b/0": 3, "b/1": 4, "c": 5}


def test_epochs_that_cannot_be_seen_are_refused(kit, trainer_for):
    trainer = trainer_for(loader=iter(kit.batches()), max_iters=3)
    trainer.register_hook(nt.EvalHook(1, dict, unit="epoch"))
    with pytest.raises(UsageError, match="unit='update'"):
        trainer.train()


def test_a_plateau_schedule_reads_every_score_within_an_epoch_also_when_resumed(trainer_for):
    for stop in (3, None):
        trainer = trainer_for(scheduler=nt.schedules.Plateau(patience=0, factor=0.5))
        trainer.register_hooks(
            [nt.EvalHook(1, lambda: {"Eval Metric": 1}, unit="update"), stop_after(stop)]
        )
        trainer.train()
    assert (trainer.start_iter, trainer.lr) == (4, 0.1 / 2**5)


def test_another_hook_may_drive_an_evaluation(trainer_for):
    trainer, inner = trainer_for(), nt.EvalHook(1, lambda: {"score": 1})
    inner.trainer = trainer
    trainer.register_hook(hook(after_epoch=lambda _: inner.after_epoch()))
    trainer.train()
    assert trainer.metric_storage["score"].global_sum == 2
