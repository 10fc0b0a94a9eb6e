import json
import shutil
from pathlib import Path

import pytest

import neutral_train as nt
from neutral_train.errors import CheckpointError
from support import (
    assert_same_bits,
    checkpoint_names,
    full_run,
    hook,
    jsonl_points,
    rates_used,
    stop_after,
    tensorboard_events,
    tensorboard_points,
)


@pytest.mark.parametrize("native", [False, True])
@pytest.mark.parametrize("mode", ["fix", "factor", "auto"])
def test_rates_before_at_and_after_the_end_of_warmup(kit, trainer_for, native, mode):
    def rates(work_dir, stop=None):
        model = kit.mlp()
        optimizer = kit.native_sgd(model, 0.1)
        schedule = kit.native_step_schedule(optimizer, 1, 0.5) if native else nt.schedules.Cosine(3)
        options = {"warmup_t": 4, "warmup_mode": mode, "warmup_factor": 0.1, "max_epochs": 3}
        trainer = trainer_for(model, optimizer, schedule, work_dir=work_dir, **options)
        used = rates_used(trainer)
        trainer.register_hook(stop_after(stop))
        trainer.train()
        return used

    expected = rates("whole")
    for stop in (1, 2, 3, 4):
        assert rates(str(stop), stop) + rates(str(stop)) == expected


class Holder(nt.HookBase):
    def __init__(self, value=None):
        self.value = value

    def state_dict(self):
        return {"value": self.value}

    def load_state_dict(self, state):
        self.value = state["value"]


def test_two_hooks_of_one_class_each_get_their_own_state(kit, trainer_for):
    first = trainer_for()
    first.register_hooks([Holder("a"), Holder(kit.array([1.5]))])
    first.train()
    second, holders = trainer_for(max_epochs=3), [Holder(), Holder()]
    second.register_hooks(holders)
    second.train()
    assert (holders[0].value, kit.numpy(holders[1].value).tolist()) == ("a", [1.5])


def test_hooks_that_came_or_went_are_reported(trainer_for, warnings_logged):
    first, second = trainer_for(), trainer_for(max_epochs=3)
    first.register_hook(Holder())
    second.register_hook(nt.EMAHook(0.9))
    first.train()
    second.train()
    assert [("Holder" in text, "EMAHook" in text) for text in warnings_logged()] == [(1, 0), (0, 1)]


def test_an_explicit_file_wins_over_newer_ones(trainer_for):
    trainer_for(max_epochs=4).train()
    trainer = trainer_for(max_epochs=2)
    trainer.load_checkpoint("work_dir/checkpoints/epoch_0.safetensors")
    trainer.train()
    assert (trainer.start_iter, trainer.cur_iter) == (3, 5)
    later = trainer_for(max_epochs=5)
    later.train()
    assert later.start_iter == 6  # The newest file is the one written last, not epoch_3.


def test_new_settings_win_and_exactly_two_files_are_kept(kit, trainer_for):
    def train(lr, epochs, start=None, **options):
        model = kit.mlp()
        optimizer, schedule = kit.native_sgd(model, lr, 0.9), nt.schedules.Polynomial(epochs)
        trainer = trainer_for(model, optimizer, schedule, max_epochs=epochs, **options)
        rates = rates_used(trainer)
        trainer.train(start)
        return rates

    train(0.1, 4)
    rates = train(0.01, 10, "work_dir", checkpoint_period=3, max_num_checkpoints=2)
    assert rates[0] == pytest.approx(0.01 * (1 - 4 / 10))
    assert checkpoint_names() == ["epoch_8.safetensors", "epoch_9.safetensors"]


def test_retention_spares_the_best_and_the_users_own_files(trainer_for):
    folder, scores = Path("work_dir/checkpoints"), [5, 1, 3, 4, 2]

    def meddle(trainer):
        if trainer.cur_epoch == 1:
            trainer.save_checkpoint("epoch_77.safetensors")
            shutil.copy(folder / "epoch_0.safetensors", folder / "epoch_0_copy.safetensors")
            (folder / "notes.txt").write_text("mine")

    for epochs in (3, 5):
        trainer = trainer_for(max_epochs=epochs, max_num_checkpoints=1)
        trainer.register_hooks(
            [
                nt.EvalHook(1, lambda t=trainer: {"a": scores[t.cur_epoch], "b/c": t.cur_epoch}),
                nt.BestCheckpointHook("a", "min"),
                nt.BestCheckpointHook("b/c", "max"),
                hook(after_epoch=meddle),
            ]
        )
        trainer.train()
    names = ["best", "best_b_c", "epoch_0_copy", "epoch_4", "epoch_77"]
    assert checkpoint_names() == [*(f"{name}.safetensors" for name in names), "notes.txt"]
    for name, epoch in {"best": 1, "best_b_c": 4}.items():
        trainer.load_checkpoint(folder / f"{name}.safetensors")
        assert trainer.cur_epoch == epoch


def test_the_best_of_an_open_window_has_the_judged_weights(kit, trainer_for, warnings_logged):
    trainer, judged = trainer_for(max_iters=6, accumulate=2, checkpoint_period=0), []
    trainer.register_hooks(
        [
            nt.EvalHook(3, lambda: judged.append(kit.weights(trainer.model)) or {"a": len(judged)}),
            nt.BestCheckpointHook("a", "min"),
        ]
    )
    trainer.train()
    trainer.load_checkpoint("work_dir/checkpoints/best.safetensors")
    assert_same_bits(kit.weights(trainer.model), judged[0])
    assert "inside an accumulation window" in warnings_logged()[-1]


def test_another_batch_size_restarts_the_epoch_with_a_warning(kit, trainer_for, warnings_logged):
    first, second = trainer_for(), trainer_for(loader=kit.batches(2))
    first.register_hook(stop_after(4))
    first.train()
    second.train("work_dir")
    assert (second.cur_iter, second.cur_epoch, second.inner_iter, second.max_iters) == (6, 1, 1, 7)
    new_settings, restart = warnings_logged()
    assert "length) was 3 and is now 2" in new_settings and "Epoch 1 starts again" in restart


@pytest.mark.parametrize("change", ["shape", "layers", "optimizer", "hook"])
def test_a_checkpoint_that_does_not_fit_changes_nothing(kit, trainer_for, change):
    class Picky(Holder):
        def load_state_dict(self, state):
            if change == "hook" and state["value"]:
                raise KeyError("older state")

    first = trainer_for(scheduler=nt.schedules.Exponential(0.5))
    first.register_hooks([Holder("saved"), Picky("saved")])
    first.train()
    model = kit.mlp((4, 9 if change == "shape" else 8, 2), norm=change == "layers")
    optimizer = nt.optim.Adam(0.1) if change == "optimizer" else None
    second, holder = trainer_for(model, optimizer, nt.schedules.Exponential(0.5)), Holder("own")
    second.register_hooks([holder, Picky()])
    before = kit.weights(model)
    message = {
        "shape": r"shapes differ for 0.weight \(\(8, 4\) in the file, \(9, 4\) here\)",
        "layers": "the file lacks 1.",
        "optimizer": "state of SGD, and this optimizer is Adam",
        "hook": "older state",
    }[change]
    with pytest.raises(CheckpointError, match=message):
        second.load_checkpoint(auto_resume=True)
    assert_same_bits(kit.weights(model), before)
    assert (holder.value, second.lr, second.start_iter, second.metric_storage) == (
        "own",
        0.1,
        0,
        {},
    )


def test_logs_are_cut_back_to_one_value_per_tag_and_step(trainer_for):
    def build():
        trainer = trainer_for(max_iters=20, checkpoint_period=10, log_period=1)
        trainer.register_hook(nt.EvalHook(4, lambda: {"odd name!": trainer.cur_iter}))
        trainer.register_hook(hook(after_iter=lambda t: t.log_image("image", [[0.5]])))
        return trainer

    crashing = build()
    crashing.register_hook(hook(before_iter=lambda t: 1 / (t.cur_iter - 16)))
    with pytest.raises(ZeroDivisionError):
        crashing.train()
    Path("work_dir/checkpoints/iter_15.safetensors").unlink()  # A kill would not have saved it.
    [events] = Path("work_dir/tb_logs").iterdir()
    others = Path(shutil.copy(events, "work_dir/events.out.tfevents.1.other"))
    for path in (events, Path("work_dir/metrics.jsonl")):  # A kill can cut a write short.
        path.write_bytes(path.read_bytes()[:-7])
    size_of_others = others.stat().st_size
    build().train()
    for points, name in ((jsonl_points(), "odd name!"), (tensorboard_points(), "odd_name_")):
        assert [step for step, _ in points["total_loss"]] == list(range(20))
        assert points[name] == [(n, n) for n in (3, 7, 11, 15, 19)]
    assert [image.step for image in tensorboard_events().Images("image")] == list(range(20))
    assert full_run.progress_lines("work_dir") == [f"Iter: [{n}/19]" for n in range(20)]
    assert "ZeroDivisionError" in Path("work_dir/log_rank0.txt").read_text()
    cut = Path("work_dir/superseded/1/metrics.jsonl").read_text().splitlines()
    assert [json.loads(line)["iter"] for line in cut[:-1]] == [10, 11, 12, 13, 14]
    assert "moved to work_dir/superseded/1" in Path("work_dir/log_rank0.txt").read_text()
    assert others.stat().st_size == size_of_others


def test_a_fresh_start_sets_its_own_old_logs_aside_but_not_another_runs(trainer_for):
    for work_dir in ("a", "b", "a"):
        trainer = trainer_for(work_dir=work_dir)
        trainer.register_hook(nt.LoggerHook(tb_log_dir="shared_board"))
        trainer.train(auto_resume=False)
    assert [step for step, _ in jsonl_points("a")["lr"]] == [2, 5]
    assert [step for step, _ in jsonl_points("a/superseded/1")["lr"]] == [2, 5]
    assert [step for step, _ in tensorboard_points("shared_board")["lr"]] == [2, 5, 2, 5]


def test_a_run_that_left_logs_but_no_checkpoint_is_set_aside_with_that_reason(trainer_for):
    trainer_for().train()
    shutil.rmtree("work_dir/checkpoints")  # As after a kill in the first epoch.
    trainer_for().train()
    said = "moved to work_dir/superseded/1. It had saved no checkpoint to continue from."
    assert said in Path("work_dir/log_rank0.txt").read_text()
    assert [step for step, _ in jsonl_points("work_dir/superseded/1")["lr"]] == [2, 5]


def test_a_failed_last_save_is_tried_again(trainer_for):
    obstacle = Path("work_dir/checkpoints/epoch_1.safetensors")
    obstacle.mkdir(parents=True)
    trainer = trainer_for(checkpoint_period=0)
    with pytest.raises(CheckpointError, match="Cannot write"):
        trainer.train()
    obstacle.rmdir()
    trainer.train()
    assert obstacle.is_file()


def test_a_live_generator_is_not_skipped_on_a_second_attempt(kit, trainer_for):
    taken, divisors = [], [0, 1]
    generator = (taken.append(n) or kit.batches()[0] for n in range(99))
    trainer = trainer_for(loader=generator, max_iters=10, checkpoint_period=5)
    trainer.register_hook(hook(after_iter=lambda t: t.cur_iter == 7 and 1 / divisors.pop(0)))
    with pytest.raises(ZeroDivisionError):
        trainer.train()
    trainer.train()
    assert (trainer.start_iter, len(taken)) == (8, 10)


def test_another_runs_files_are_never_adopted(trainer_for):
    trainer_for(max_epochs=9, work_dir="teacher").train()
    trainer_for(max_epochs=1).train()
    shutil.copy(
        "teacher/checkpoints/epoch_8.safetensors", "work_dir/checkpoints/teacher.safetensors"
    )
    resumed = trainer_for()
    resumed.train()
    assert resumed.start_iter == 3
    fresh, failures = trainer_for(), [0]
    fresh.register_hook(hook(before_iter=lambda t: t.cur_iter and failures and 1 / failures.pop()))
    with pytest.raises(ZeroDivisionError):
        fresh.train(auto_resume=False)
    fresh.train()
    assert fresh.start_iter == 1


def test_going_back_keeps_the_best_of_the_abandoned_attempt(trainer_for):
    for scores, start in ([0.1, 0.9, 0.5], None), ([0.1, 0.2, 0.15], "epoch_0.safetensors"):
        trainer = trainer_for(max_epochs=3)
        evaluation = nt.EvalHook(1, lambda t=trainer, s=scores: {"score": s[t.cur_epoch]})
        trainer.register_hooks([evaluation, nt.BestCheckpointHook("score", "max")])
        trainer.train(start and f"work_dir/checkpoints/{start}")
    for path, score in {"superseded/1/checkpoints/best": 0.9, "checkpoints/best": 0.2}.items():
        trainer.load_checkpoint(f"work_dir/{path}.safetensors")
        assert trainer.metric_storage["score"].latest == score


def test_momentum_can_be_switched_on_at_a_resume(kit, trainer_for):
    for momentum, epochs in ((0.0, 1), (0.9, 2)):
        model = kit.mlp()
        trainer = trainer_for(model, kit.native_sgd(model, 0.1, momentum), max_epochs=epochs)
        trainer.train("work_dir" if momentum else None)
    assert (trainer.start_iter, trainer.cur_iter) == (3, 5)


def test_a_schedule_that_was_assigned_later_resumes(trainer_for):
    def rates(work_dir, stop=None):
        trainer = trainer_for(work_dir=work_dir)
        trainer.lr_scheduler = nt.LRWarmupScheduler(
            nt.schedules.Exponential(0.5), False, optimizer=trainer.run_state.optimizers[0].rates
        )
        used = rates_used(trainer)
        trainer.register_hook(stop_after(stop))
        trainer.train()
        return used

    assert rates("parts", 2) + rates("parts") == pytest.approx([0.1 / 2**n for n in range(6)])
