import math
import os
import shutil
from pathlib import Path

import pytest

import neutral_train as nt
from neutral_train.errors import CheckpointError, UsageError
from support import assert_same_bits, checkpoint_names, differ, hook, stop_after

SCORES = [5, 3, 4, math.nan, 1, 3, 2, 6]
BEST = "work_dir/checkpoints/best.safetensors"


@pytest.fixture
def scored(kit, trainer_for):
    """A Trainer whose iteration n scores SCORES[n]. `seen` has the weights that were judged."""

    def build(*hooks, model=None, **options):
        def evaluate():
            trainer.seen[trainer.cur_iter] = kit.weights(trainer.model)
            return {"score": SCORES[trainer.cur_iter]}

        options = {"max_iters": 8, "checkpoint_period": 0} | options
        trainer = trainer_for(model, nt.optim.Adam(0.05), **options)
        trainer.seen = {}
        trainer.register_hooks([nt.EvalHook(1, evaluate), *hooks])
        return trainer

    return build


def best(**options):
    return nt.BestCheckpointHook("score", "min", **options)


def best_files(work_dir="work_dir"):
    names = [name for name in checkpoint_names(work_dir) if name.startswith("best")]
    return {name: nt.read_checkpoint(Path(work_dir, "checkpoints", name)) for name in names}


def assert_best_three(seen):
    expected = {"best.safetensors": 4, "best.iter_6.safetensors": 6, "best.iter_1.safetensors": 1}
    files = best_files()
    assert {name: each.num_iters_completed - 1 for name, each in files.items()} == expected
    for name, iteration in expected.items():
        assert_same_bits(files[name].weights, seen[iteration])


@pytest.mark.parametrize("has_links", [True, False])
def test_the_best_few_are_kept_across_resumes(scored, monkeypatch, has_links):
    def refuse(*_):
        raise PermissionError

    if not has_links:
        monkeypatch.setattr(os, "link", refuse)
    seen = {}
    for stop in (1, 4, None):
        trainer = scored(best(keep=3), stop_after(stop), max_num_checkpoints=1)
        trainer.train()
        seen |= trainer.seen
    assert_best_three(seen)
    (again := scored(best(keep=3))).train(auto_resume=False)
    assert len(best_files(again.run_state.superseded_dir)) == 3


def test_a_kill_at_any_change_to_the_folder_ends_with_the_same_files(kit, scored, monkeypatch):
    """The folder is copied before each rename, link and deletion, as a kill would leave it."""
    moments, accumulate = [], {"torch": 3, "mxnet": 1}[kit.name]  # One each, for the time.

    def copying(change):
        def changed(*args, **kwargs):
            if "checkpoints" in str(args[0]) and "partial" not in str(args[-1]):
                moments.append(shutil.copytree("work_dir", f"killed_{len(moments)}"))
            return change(*args, **kwargs)

        return changed

    whole = scored(best(keep=3), accumulate=accumulate, checkpoint_period=3)
    with monkeypatch.context() as patch:
        for name in ("replace", "link", "unlink"):
            patch.setattr(os, name, copying(getattr(os, name)))
        whole.train()
    assert len(moments) > 10
    for moment in moments:
        shutil.rmtree("work_dir")
        os.rename(moment, "work_dir")
        scored(best(keep=3), accumulate=accumulate, checkpoint_period=3).train()
        assert_best_three(whole.seen)


def test_a_resume_from_further_back_finds_the_best_of_that_time(scored):
    (first := scored(best(keep=4), checkpoint_period=3)).train()
    second = scored(best(keep=4, restore=True), max_iters=4)
    second.train("work_dir/checkpoints/iter_2.safetensors")
    assert_same_bits(nt.read_checkpoint(BEST).weights, first.seen[1])
    assert sorted(best_files()) == ["best.iter_2.safetensors", "best.safetensors"]


def test_a_best_that_is_in_another_folder_is_not_waited_for(kit, scored, warnings_logged):
    scored(best(), stop_after(5), work_dir="first").train()
    trainer = scored(best(restore=True))
    trainer.train("first")
    assert_same_bits(kit.weights(trainer.model), trainer.seen[6])
    assert "1, are not in this run's folder" in warnings_logged()[-1]


@pytest.mark.parametrize("work_dir", ["work_dir", None])
@pytest.mark.parametrize("has_ema", [False, True])
def test_restore_gives_what_was_judged_and_training_goes_on_from_the_last(
    kit, scored, work_dir, has_ema
):
    ema = nt.EMAHook(0.5) if has_ema else None
    trainer = scored(best(restore=True), ema, max_iters=6, work_dir=work_dir)
    trainer.train()
    assert_same_bits(kit.weights(trainer.model), trainer.seen[4])
    with trainer.run_state.evaluating():
        assert_same_bits(kit.weights(trainer.model), trainer.seen[4])
    trainer.save_checkpoint(Path("after").resolve())
    trainer.max_iters = 8
    trainer.train()
    assert_same_bits(kit.weights(trainer.model), trainer.seen[4])
    resumed, plain = (scored(ema and nt.EMAHook(0.5), work_dir=name) for name in "ab")
    resumed.train("after")
    plain.train()
    assert_same_bits(trainer.seen[7], plain.seen[7])
    assert_same_bits(resumed.seen[7], plain.seen[7])


def test_weights_that_the_user_sets_after_a_restore_are_the_ones_saved(kit, scored):
    (trainer := scored(best(restore=True))).train()
    nt.set_value(trainer.model[0].bias, 7)
    trainer.save_checkpoint("after")
    assert_same_bits(nt.read_checkpoint("work_dir").weights, kit.weights(trainer.model))


def test_only_an_end_restores_and_so_does_an_ended_run_started_again(kit, scored):
    def run(stop):
        stopper = nt.EarlyStoppingHook("score", "min", 2)
        (trainer := scored(best(restore=True), stopper, stop_after(stop))).train()
        return trainer

    stopped = run(2)
    assert_same_bits(kit.weights(stopped.model), stopped.seen[2])
    ended, again = run(None), run(None)
    assert (list(ended.seen), list(again.seen)) == ([3], [])
    for trainer in (ended, again):
        assert_same_bits(kit.weights(trainer.model), stopped.seen[1])
    assert_same_bits(nt.read_checkpoint("work_dir").weights, ended.seen[3])


@pytest.fixture(autouse=True)
def each_trainer_as_in_a_new_process(monkeypatch):
    monkeypatch.setattr("neutral_train.checkpoint.resume_rule.was_trained_here", lambda _: False)


def on_base(kit):
    model = kit.mlp()
    nt.freeze_module(model[0])
    return model


@pytest.mark.parametrize("stop", [None, 5, 6])
def test_a_base_that_trains_after_the_best_is_restored_too(kit, scored, stop):
    seen = {}
    for each in (stop, None):
        thaw = hook(after_iter=lambda t: t.cur_iter == 5 and nt.unfreeze_module(t.model[0]))
        hooks = best(restore=True), thaw, stop_after(each)
        (trainer := scored(*hooks, model=on_base(kit), checkpoint_frozen=False)).train()
        seen |= trainer.seen
    assert len(nt.read_checkpoint(BEST).left_out) == 2
    assert_same_bits(kit.weights(trainer.model), seen[4])


def test_a_base_that_was_overwritten_after_the_best_is_an_error(kit, scored):
    overwrite = hook(after_iter=lambda t: t.cur_iter == 5 and nt.set_value(t.model[0].bias, 1))
    trainer = scored(best(restore=True), overwrite, model=on_base(kit), checkpoint_frozen=False)
    with pytest.raises(CheckpointError, match=r"has ended and is saved.*other values for 0\.bias"):
        trainer.train()
    assert_same_bits(kit.weights(trainer.model), trainer.seen[7])


@pytest.mark.parametrize("in_average", [False, True])
def test_a_score_from_a_users_hook_stands_for_the_weights_that_it_saw(kit, scored, in_average):
    ema, seen, loaded = nt.EMAHook(0.5), [], kit.mlp()

    def judge(trainer):
        seen.append(kit.weights(trainer.model))
        trainer.log(own=trainer.cur_iter)

    def judge_average(trainer):
        with ema.averaged():
            judge(trainer)

    own = hook(after_iter=judge_average if in_average else judge)
    (trainer := scored(ema, own, nt.BestCheckpointHook("own", "max"), max_iters=2)).train()
    nt.load_weights(loaded, BEST)
    assert_same_bits(kit.weights(loaded), seen[-1])
    assert differ(seen[-1], trainer.seen[1]) != in_average


def test_what_cannot_work_is_refused(scored):
    with pytest.raises(UsageError, match=r"work_dir=None.*restore=True"):
        scored(best(), work_dir=None).train()
    with pytest.raises(UsageError, match="Only one"):
        scored(best(restore=True), best(restore=True)).train()
    with pytest.raises(UsageError, match="keep"):
        best(keep=0)
