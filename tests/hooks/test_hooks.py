import pytest

import neutral_train as nt
from neutral_train.errors import CheckpointError, UsageError
from support import checkpoint_names, hook, jsonl_points

STAGES = ["before_train", "before_epoch", "before_iter", "after_iter", "after_epoch", "after_train"]


def test_stages_run_in_order(kit, trainer_for):
    calls = []
    trainer = trainer_for(loader=kit.batches(2))
    trainer.register_hook(hook(**{s: lambda t, s=s: calls.append(s) for s in STAGES}))
    trainer.train()
    epoch = ["before_epoch", *["before_iter", "after_iter"] * 2, "after_epoch"]
    assert calls == ["before_train", *epoch * 2, "after_train"]


def test_priority_then_order_of_registration(trainer_for):
    calls, trainer = [], trainer_for(max_iters=1)
    for label, priority in [("c", 10), ("b1", 5), ("a", 1), ("b2", 5)]:
        trainer.register_hook(hook(priority, after_iter=lambda t, x=label: calls.append(x)))
    trainer.train()
    assert calls == ["a", "b1", "b2", "c"]
    defaults = ["LRUpdateHook", "DistributedHook", "CheckpointHook", "LoggerHook"]
    assert trainer_for().hook_info == defaults


def test_helpers(trainer_for):
    class Watch(nt.HookBase):
        def __init__(self):  # No call to super().__init__().
            self.rows = []

        def after_iter(self):
            periods = [self.every_n_iters(2), self.every_n_inner_iters(2), self.every_n_epochs(2)]
            lasts = [self.is_last_inner_iter(), self.is_last_epoch(), self.is_last_iter()]
            self.rows.append("".join("x" if flag else "." for flag in periods + lasts))
            assert not any(f(0) for f in (self.every_n_iters, self.every_n_epochs))

    trainer, watch = trainer_for(), Watch()
    trainer.register_hooks([watch, None])
    trainer.train()
    assert watch.rows == ["......", "xx....", "...x..", "x.x.x.", ".xx.x.", "x.xxxx"]
    assert (watch.class_name, watch.checkpointable) == ("Watch", False)
    assert watch.metric_storage is trainer.metric_storage


def test_on_exception_replaces_after_train(trainer_for):
    calls, trainer = [], trainer_for()
    trainer.register_hooks(
        [
            hook(after_iter=lambda t: 1 / 0, on_exception=lambda t, error: [][0]),
            hook(after_train=calls.append, on_exception=lambda t, error: calls.append(type(error))),
        ]
    )
    with pytest.raises(ZeroDivisionError):
        trainer.train()
    assert calls == [ZeroDivisionError]
    with open("work_dir/log_rank0.txt") as log:
        assert "ZeroDivisionError" in log.read()


@pytest.mark.parametrize(
    ("limit", "period", "expected"),
    [
        ({"max_epochs": 5}, 2, [5, 11, 14]),
        ({"max_epochs": 4}, 2, [5, 11]),
        ({"max_epochs": 3}, 0, [8]),
        ({"max_iters": 10}, 4, [3, 7, 9]),
    ],
)
def test_evaluation_runs_each_period_and_once_at_the_end(trainer_for, limit, period, expected):
    trainer = trainer_for(**limit)
    trainer.register_hook(nt.EvalHook(period, lambda: {"score": trainer.cur_iter}))
    trainer.train()
    assert jsonl_points()["score"] == [(n, n) for n in expected]


def test_evaluation_switches_the_mode_and_back(kit, trainer_for):
    modes = []

    def forward(self, x):
        modes.append(kit.is_training(self))
        return self.layer(x)

    model = kit.module(forward, layer=kit.linear(4, 2))
    trainer = trainer_for(model, loader=kit.batches(1))
    trainer.register_hook(nt.EvalHook(1, lambda: {"mean": model(kit.array(kit.data()[0])).mean()}))
    trainer.train()
    assert modes == [True, False, True, False]


def test_a_standard_hook_replaces_its_default(trainer_for):
    trainer = trainer_for(max_epochs=4)
    trainer.register_hooks([nt.CheckpointHook(2, max_to_keep=1), nt.LRUpdateHook()])
    trainer.train()
    assert checkpoint_names() == ["epoch_3.safetensors"]
    assert trainer.lr_scheduler.last_epoch == 4


def test_bad_hooks_are_explained(trainer_for):
    trainer = trainer_for()
    with pytest.raises(UsageError, match="not the class EvalHook itself"):
        trainer.register_hook(nt.EvalHook)
    with pytest.raises(UsageError, match="priority must be from 1"):
        trainer.register_hook(hook(priority=11))
    with pytest.raises(UsageError, match="no load_state_dict"):
        trainer.register_hook(hook(state_dict=lambda t: {}))
    trainer.register_hook(nt.EvalHook(1, lambda: 0.5))
    with pytest.raises(UsageError, match="must return a dict"):
        trainer.train()


def test_state_that_cannot_be_saved_fails_before_the_first_step(trainer_for):
    trainer = trainer_for()
    trainer.register_hook(hook(state_dict=lambda t: {"file": object()}, load_state_dict=print))
    with pytest.raises(CheckpointError, match="hooks/FunctionHook/file, which is object"):
        trainer.train()
    assert not trainer.metric_storage


def test_an_evaluation_result_never_joins_a_training_loss(trainer_for, warnings_logged):
    trainer = trainer_for(loss_fn=lambda out, y: {"loss": ((out - y) ** 2).mean()})
    trainer.register_hook(nt.EvalHook(1, lambda: {"loss": 99.0}))
    trainer.register_hook(hook(10, after_train=lambda t: t.log(last_word=1)))
    trainer.train()
    points = jsonl_points()
    assert (points["eval_loss"], points["loss"]) == ([(2, 99), (5, 99)], points["total_loss"])
    assert points["last_word"] == [(5, 1)]
    assert ["'eval_loss'" in text for text in warnings_logged()] == [True]


def test_an_evaluation_may_name_a_result_like_an_argument_of_log(trainer_for):
    trainer = trainer_for(max_epochs=1)
    trainer.register_hook(nt.EvalHook(1, lambda: {"smooth": 0.5, "iter": 7}))
    trainer.train()
    points = jsonl_points()
    assert (points["smooth"], points["eval_iter"]) == ([(2, 0.5)], [(2, 7)])


def test_evaluations_with_one_name_keep_their_own_curves_across_a_resume(trainer_for):
    for epochs in (1, 4):
        trainer = trainer_for(max_epochs=epochs)
        trainer.register_hook(
            nt.EvalHook(2, lambda t=trainer: {"score": 1} if t.cur_epoch else None)
        )
        trainer.register_hook(nt.EvalHook(1, lambda: {"score": 2}))
        trainer.train()
    points = jsonl_points()
    assert (points["score"], points["score_2"]) == (
        [(n, 2) for n in (2, 5, 8, 11)],
        [(5, 1), (11, 1)],
    )


def test_best_hooks_whose_metrics_are_spelt_alike_have_a_file_each(trainer_for):
    trainer, names = trainer_for(), ["first", "a/b", "a b", "A_b"]
    trainer.register_hook(nt.EvalHook(1, lambda: dict.fromkeys(names, 1)))
    trainer.register_hooks(nt.BestCheckpointHook(name, "max") for name in names)
    trainer.train()
    expected = ["best", "best_A_b_3", "best_a_b", "best_a_b_2"]
    assert checkpoint_names()[:4] == [f"{name}.safetensors" for name in expected]


def test_clearing_the_metrics_hides_no_score_from_early_stopping(trainer_for):
    trainer = trainer_for(max_epochs=9)
    trainer.register_hook(nt.EvalHook(1, lambda: {"score": trainer.cur_epoch}))
    trainer.register_hook(hook(after_epoch=lambda t: t.metric_storage.clear()))
    trainer.register_hook(nt.EarlyStoppingHook("score", "min", 2))
    trainer.train()
    assert trainer.cur_epoch == 2
