"""What happens on one rank only. The pool fails any test that hangs."""

import os
import shutil
import signal
from pathlib import Path

import numpy as np
import pytest

import neutral_train as nt
from support import (
    assert_same_bits,
    checkpoint_names,
    hook,
    jsonl_points,
    stop_after,
    tensorboard_points,
)


def own_batches(kit, count=4):
    return kit.batches(2 * count)[nt.get_rank() :: 2]


def build(kit, loader=None, schedule=None, model=None, **options):
    options = {"max_epochs": 0 if "max_iters" in options else 2, "loss_fn": "mse"} | options
    model = kit.mlp(norm=True) if model is None else model
    return nt.Trainer(model, nt.optim.SGD(0.1), schedule, loader or own_batches(kit), **options)


def on_rank(rank, *hooks):
    return hooks if nt.get_rank() == rank else ()


def log_of(rank=0):
    return Path(f"work_dir/log_rank{rank}.txt").read_text()


def train_with_nan(kit, where, policy):
    batches = own_batches(kit)
    if where == "batch" and nt.get_rank() == 1:
        batches[1][0][0, 0] = np.nan
    trainer, seen = build(kit, batches, max_epochs=1, on_nonfinite=policy), []

    def poison(t):
        if where == "gradient" and t.cur_iter == 1:
            kit.gradients(t.model)["0.weight"][:] = np.nan

    trainer.register_hooks(on_rank(1, hook(after_backward=poison)))
    trainer.register_hook(hook(after_iter=lambda t: seen.append(kit.weights(t.model))))
    trainer.train()
    return seen


@pytest.mark.parametrize("where", ["batch", "gradient"])
def test_a_nan_on_rank_1_is_skipped_by_all(ranks, where):
    first, second = ranks.run(train_with_nan, where, "skip")
    for weights in (first[1], second[0], second[1]):
        assert_same_bits(weights, first[0])
    assert_same_bits(second[3], first[3])
    assert all(np.isfinite(values).all() for values in first[3].values())


def test_a_nan_on_rank_1_raises_on_all_and_names_the_rank(ranks):
    for failure in ranks.outcomes(train_with_nan, "batch", "raise"):
        assert failure.kind == "NonFiniteError"
        assert "At iteration 1, total_loss is nan on rank 1" in failure.message
        assert "On rank 1: It is in the input: batch[0] has 1 NaN" in failure.message


def stop_on_rank_1(kit, by_signal):
    trainer = build(kit, accumulate=2)
    send = hook(before_iter=lambda t: t.cur_iter == 4 and os.kill(os.getpid(), signal.SIGTERM))
    trainer.register_hooks(on_rank(1, send if by_signal else stop_after(4)))
    trainer.train()
    return trainer.cur_iter, checkpoint_names()


def test_a_stop_request_on_rank_1_stops_and_saves_all(ranks):
    assert (
        ranks.run(stop_on_rank_1, False) == [(5, ["epoch_0.safetensors", "iter_5.safetensors"])] * 2
    )


def test_a_signal_to_rank_1_stops_and_saves_all(ranks):
    assert [f[:2] for f in ranks.outcomes(stop_on_rank_1, True)] == [
        ("TrainingInterrupted", "143")
    ] * 2
    assert "iter_5.safetensors" in checkpoint_names()


def fail_on_rank_1(kit, stage):
    def fail(*args):
        if nt.get_rank() == 1 and (trainer.cur_iter >= 2 or stage == "before_train"):
            raise KeyError("planted")

    def loss(outputs, targets):
        if stage == "loss":
            fail()
        return ((outputs - targets) ** 2).mean()

    trainer, told = build(kit, loss_fn=loss), []
    trainer.register_hook(hook(on_exception=lambda t, error: told.append(error), **{stage: fail}))
    with pytest.raises((KeyError, nt.errors.DistributedError)) as caught:
        trainer.train()
    assert told == [caught.value]
    return str(caught.value), nt.all_gather(nt.get_rank())


@pytest.mark.parametrize(
    "stage", ["before_train", "before_iter", "loss", "after_backward", "after_epoch", "after_train"]
)
def test_an_exception_on_rank_1_fails_all_while_its_process_lives_on(ranks, stage):
    first, second = ranks.run(fail_on_rank_1, stage)
    assert (first[0], second[0]) == ("Rank 1 failed with KeyError: 'planted'", "'planted'")
    assert first[1] == second[1] == [0, 1]  # The ranks can still talk.
    assert "planted" in log_of(0) and "Traceback" in log_of(1)


def read_and_save_on_one_rank(kit, rank):
    trainer, losses = build(kit), []

    def after_iter(t):
        losses.append(t.metric_storage.values_maybe_smooth["total_loss"])
        if t.cur_iter == 2:
            t.save_checkpoint("mine.safetensors")

    save_last = hook(after_train=lambda t: t.save_checkpoint("last.safetensors"))
    trainer.register_hooks(on_rank(rank, hook(after_iter=after_iter), save_last))
    trainer.train(None if rank is not None else "work_dir/checkpoints/mine.safetensors")
    assert "mine.safetensors" in checkpoint_names()
    assert ("last.safetensors" in checkpoint_names()) == (rank is not None)
    return trainer.start_iter, kit.weights(trainer.model)


@pytest.mark.parametrize("rank", [0, 1])
def test_a_hook_reads_metrics_and_saves_on_one_rank_only(ranks, rank):
    (_, weights), _ = ranks.run(read_and_save_on_one_rank, rank)
    for start_iter, resumed in ranks.run(read_and_save_on_one_rank, None):
        assert start_iter == 3
        assert_same_bits(resumed, weights)
    assert "may not be exact" not in log_of()


def save_then_fail(kit):
    def after_iter(t):
        t.save_checkpoint("before.safetensors")
        raise KeyError("planted")

    trainer = build(kit)
    after = hook(on_exception=lambda t, error: t.save_checkpoint("after.safetensors"))
    trainer.register_hooks([*on_rank(0, hook(after_iter=after_iter)), after])
    trainer.train()


def test_saves_around_a_failure_are_still_made(ranks):
    assert [f.kind for f in ranks.outcomes(save_then_fail)] == ["KeyError", "DistributedError"]
    assert checkpoint_names() == ["after.safetensors", "before.safetensors", "iter_0.safetensors"]


def follow_a_metric(kit, only_rank_0):
    trainer = build(kit, schedule=nt.schedules.Plateau(factor=0.5, patience=0), max_epochs=9)
    scores, rates = iter([3, 2, 2.5, 2.5, 2.5, 1, 1, 1, 1]), []
    followers = [
        nt.EvalHook(1, lambda: {"Eval Metric": next(scores)} if nt.is_main_process() else None),
        nt.EarlyStoppingHook("Eval Metric", "min", 3),
        nt.BestCheckpointHook("Eval Metric", "min"),
    ]
    trainer.register_hooks(on_rank(0, *followers) if only_rank_0 else followers)
    trainer.register_hook(hook(before_epoch=lambda t: rates.append(t.lr)))
    trainer.train()
    return rates, kit.weights(trainer.model)


@pytest.mark.parametrize("only_rank_0", [False, True])
def test_plateau_early_stopping_and_best_follow_rank_0(ranks, only_rank_0):
    first, second = ranks.run(follow_a_metric, only_rank_0)
    assert first[0] == second[0] == pytest.approx([0.1, 0.1, 0.1, 0.05, 0.025])
    assert_same_bits(first[1], second[1])
    assert "best.safetensors" in checkpoint_names()


def train_and_log(kit):
    trainer = build(kit, log_period=1, max_num_checkpoints=1)
    trainer.register_hook(hook(after_epoch=lambda t: t.log_image("ones", np.ones((4, 4)))))
    trainer.train()


def test_only_rank_0_writes_but_each_rank_has_a_log(ranks):
    ranks.run(train_and_log)
    assert checkpoint_names() == ["epoch_1.safetensors"]
    assert len(os.listdir("work_dir/tb_logs")) == 1
    for points in (jsonl_points(), tensorboard_points()):
        assert [step for step, _ in points["total_loss"]] == list(range(8))
    assert "Epoch: [1][3/3]" in log_of(0) and "Epoch: [1][3/3]" in log_of(1)
    assert "WARNING" not in log_of()


def disagree(kit, on_what):
    rank = nt.get_rank()
    model = kit.mlp((4, 8 + rank * (on_what == "model"), 2))
    trainer = build(kit, model=model, max_epochs=2 + rank * (on_what == "limit"))
    if on_what == "collective":
        trainer.register_hooks(on_rank(0, hook(after_iter=lambda t: nt.barrier())))
    trainer.train()


@pytest.mark.parametrize(
    ("on_what", "message"),
    [
        ("model", "The models of ranks 0 and 1 differ in 0.weight"),
        ("limit", "The ranks disagree on max_epochs: [2, 3]"),
        ("collective", "rank 0 is at barrier(); rank 1 is at the end of iteration 0's hooks"),
    ],
)
def test_ranks_that_disagree_are_told_on_what(ranks, on_what, message):
    assert [message in failure.message for failure in ranks.outcomes(disagree, on_what)] == [
        True
    ] * 2


def train_alone(kit):
    with nt.distributed.alone():
        loader = nt.data.Loader(nt.data.ArrayDataset(*kit.data()), 4)
        trainer = build(kit, loader, work_dir=f"{os.getpid()}")
    trainer.max_epochs = 1 + nt.get_rank()
    trainer.train()
    return trainer.cur_iter + 1


def test_each_rank_can_train_by_itself(ranks):
    assert ranks.run(train_alone) == [6, 12]


def lose_the_loader_in_a_stop(kit, on_ranks):
    class Dying(list):
        def __iter__(self):
            for number, batch in enumerate(own_batches(kit)):
                if number == 2 and nt.get_rank() in on_ranks:
                    os.kill(os.getpid(), signal.SIGTERM)
                    raise RuntimeError("a worker was killed")
                yield batch

    trainer = build(kit, Dying(range(4)))
    trainer.train()
    return trainer.start_iter, kit.weights(trainer.model)


@pytest.mark.parametrize("on_ranks", [[1], [0, 1]], ids=str)
def test_a_signal_that_also_kills_the_loaders_workers_still_saves(ranks, on_ranks):
    kinds = [failure.kind for failure in ranks.outcomes(lose_the_loader_in_a_stop, on_ranks)]
    assert kinds == ["TrainingInterrupted"] * 2 and checkpoint_names() == ["iter_1.safetensors"]
    (start, resumed), _ = ranks.run(lose_the_loader_in_a_stop, [])
    assert start == 2 and "may not be exact" not in log_of()
    shutil.rmtree("work_dir")
    assert_same_bits(resumed, ranks.run(lose_the_loader_in_a_stop, [])[0][1])


def evaluate_a_wrapped_model_on_rank_0(kit):
    import torch

    nt.barrier()
    model = torch.nn.parallel.DistributedDataParallel(kit.mlp(norm=True))
    trainer = build(kit, model=model)
    trainer.register_hook(
        nt.EvalHook(1, lambda: None if nt.get_rank() else {"y": model(torch.ones(1, 4)).sum()})
    )
    trainer.train()
    return kit.weights(model)


@pytest.mark.needs("torch")
@pytest.mark.parametrize("ranks", [("torch", "torchrun")], indirect=True, ids="-".join)
def test_rank_0_can_call_the_users_ddp_by_itself(ranks):
    assert_same_bits(*ranks.run(evaluate_a_wrapped_model_on_rank_0))


def train_until_one_ranks_time_is_up(kit):
    limit = 0 if nt.get_rank() else 1000
    options = {"max_updates": 9, "accumulate": 2, "loss_fn": "mse", "max_time": limit}
    loader = nt.data.Loader(nt.data.ArrayDataset(*kit.data()), 4)
    (trainer := nt.Trainer(kit.mlp(), nt.optim.SGD(0.1), None, loader, **options)).train()
    return trainer.cur_iter


def test_max_time_on_one_rank_stops_all_at_an_update(ranks):
    assert ranks.run(train_until_one_ranks_time_is_up) == [1, 1]
    assert ranks.run(train_until_one_ranks_time_is_up) == [3, 3]
