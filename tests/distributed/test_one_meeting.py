"""What the ranks send each other in a steady step, and that the results do not depend on it."""

import pickle
from collections import Counter
from contextlib import ExitStack, contextmanager
from unittest.mock import patch

import numpy as np
import pytest

import neutral_train as nt
from neutral_train.distributed.connection import world
from support import assert_close, assert_same_bits, checkpoint_names, hook, jsonl_points

on_torch = pytest.mark.parametrize(
    "ranks", [pytest.param(("torch", "torchrun"), marks=pytest.mark.needs("torch"))], indirect=True
)


def build(kit, model=None, count=120, bad=None, work_dir="work_dir", **options):
    inputs, targets = kit.data(count, "float64")
    if bad is not None:
        inputs[bad, 0] = np.nan
    loader = nt.data.Loader(nt.data.ArrayDataset(inputs, targets), 4 // nt.get_world_size())
    model = kit.mlp(dtype="float64", norm=True) if model is None else model
    options = {"max_epochs": 1, "loss_fn": "mse", "work_dir": work_dir} | options
    return nt.Trainer(model, nt.optim.AdamW(0.05), None, loader, **options)


@contextmanager
def counting(kit, note):
    transport = type(world().transport)
    spied = [(transport, "all_gather", "small"), (transport, "broadcast", "other")]
    spied += [(pickle, "dumps", "pickle")]
    if kit.name == "torch":
        import torch.distributed as dist

        spied += [(dist, "all_reduce", "gradients"), (dist, "broadcast", "other")]
    else:
        spied += [(transport, "sum", "gradients")]
    with ExitStack() as patches:
        for owner, name, kind in spied:
            real = getattr(owner, name)

            def spy(*args, kind=kind, real=real, **kwargs):
                note(kind)
                return real(*args, **kwargs)

            patches.enter_context(patch.object(owner, name, spy))
        yield


def count_collectives(kit, accumulate, has_own_hook):
    trainer, counts = build(kit, accumulate=accumulate, clip_grad_norm=1), Counter()
    evaluation = nt.EvalHook(1, lambda: {"score": 1})
    trainer.register_hooks([evaluation, nt.BestCheckpointHook("score", "min")])
    trainer.register_hook(hook(after_iter=repr) if has_own_hook else nt.HookBase())
    with counting(kit, lambda kind: counts.update([kind] * (6 <= trainer.cur_iter < 24))):
        trainer.train()
    return dict(counts)


@pytest.mark.parametrize(
    ("accumulate", "has_own_hook", "small"), [(1, False, 18), (3, False, 6), (1, True, 36)]
)
def test_the_ranks_meet_once_an_update_and_vote_after_a_hook(
    ranks, accumulate, has_own_hook, small
):
    expected = {"small": small, "gradients": 18 // accumulate}
    assert ranks.run(count_collectives, accumulate, has_own_hook) == [expected] * 2


def train_and_log(kit, log_period):
    def step(model, batch):
        errors = (model(batch[0]) - batch[1]) ** 2
        extra = {"only_here": 3.0} if nt.get_rank() or nt.get_world_size() == 1 else {}
        return {"loss": errors.mean(), "twice": errors.mean() * 2} | extra

    options = {"loss_fn": None, "step_fn": step, "log_period": log_period, "accumulate": 4}
    work_dir = f"{nt.get_world_size()}_{log_period}"
    trainer = build(kit, kit.mlp(dtype="float64"), 77, work_dir=work_dir, **options)
    trainer.train()
    windows = {
        n: np.array(trainer.metric_storage[n].state_dict()["window"])
        for n in ("total_loss", "twice", "only_here")
    }
    return kit.weights(trainer.model) | windows


def test_the_log_period_changes_no_bit_and_no_loss_is_lost(ranks):
    each, seldom = (ranks.run(train_and_log, period)[0] for period in (1, 7))
    assert_same_bits(each, seldom)
    alone = train_and_log(ranks.kit, 7)
    assert len(seldom.pop("only_here")) == len(alone.pop("only_here")) - 1  # Rank 1 ran out first.
    assert_close(seldom, alone, 1e-6)
    assert_close(*({"loss": np.array(jsonl_points(n)["total_loss"])} for n in ("2_7", "1_7")), 1e-6)


def fail_inside_a_window(kit, how):
    def loss(outputs, targets):
        if (how, trainer.cur_iter, nt.get_rank()) == ("error", 10, 1):
            raise KeyError("planted")
        return ((outputs - targets) ** 2).mean()

    trainer = build(kit, bad=41 if how == "nan" else None, accumulate=3, loss_fn=loss)
    trainer.train()


@pytest.mark.parametrize(
    ("how", "words"),
    [("error", "'planted'"), ("nan", "At iteration 10, total_loss is nan on rank")],
)
def test_a_failure_where_the_ranks_do_not_meet_is_told_and_saved(ranks, how, words):
    assert all(words in each.message for each in ranks.outcomes(fail_inside_a_window, how))
    assert checkpoint_names() == ["iter_8.safetensors"]


def train_in_many_buckets(kit, elements, kind):
    import torch
    from torch import nn

    class Net(nn.Module):
        def __init__(self):
            super().__init__()
            self.conv, self.table = nn.Conv2d(2, 3, 2), nn.Embedding(5, 3)
            self.body, self.unused = kit.mlp((3, 8, 2), "float64"), nn.Linear(9, 9)
            self.rare = nn.Linear(2, 2)

        def forward(self, x):
            image = torch.cat([x, x.cos()], 1).view(-1, 2, 2, 2)
            y = self.body(self.conv(image).flatten(1) + self.table((x[:, 0] > 0).long()))
            is_rare = x[:, 1] > 1
            return torch.where(is_rare[:, None], self.rare(y), y) if is_rare.any() else y

    class Own(nt.Trainer):
        def train_one_iter(self):
            super().train_one_iter()

    torch.manual_seed(0)
    model, sent = Net().double().to(memory_format=torch.channels_last), []
    model.conv.weight.register_hook(lambda _: sent.append("the first layer"))
    with ExitStack() as scopes:
        scopes.enter_context(patch("neutral_train.backend.helpers._BUCKET_ELEMENTS", elements))
        scopes.enter_context(patch.object(nt, "Trainer", Own if kind == "own" else nt.Trainer))
        if nt.get_world_size() > 1:
            scopes.enter_context(counting(kit, sent.append))
        build(kit, model, 58, work_dir=None, accumulate=1 + (kind == "accumulate")).train()
    return kit.weights(model), [each for each in sent if each in ("gradients", "the first layer")]


@on_torch
@pytest.mark.parametrize("kind", ["default", "accumulate", "own"])
def test_buckets_leave_while_backward_goes_on(ranks, kind):
    (weights, sent), (others, _) = ranks.run(train_in_many_buckets, 20, kind)
    assert_same_bits(weights, others)
    assert_close(weights, train_in_many_buckets(ranks.kit, 20, kind)[0], 1e-9)
    assert sent[kind == "accumulate"] == "gradients"
    assert_same_bits(weights, ranks.run(train_in_many_buckets, 10**6, kind)[0][0])


def train_late(kit, is_late, options):
    waits = []
    with patch("neutral_train_torch.transfers.DEVICE_TYPES", ("cpu",) * is_late):
        trainer = build(kit, work_dir=str(is_late), clip_grad_norm=0.1, **options)
        step = trainer.run_state.optimizers[0].step_unread
        trainer.run_state.optimizers[0].step_unread = lambda *a: waits.append(1) or step(*a)
        try:
            trainer.train()
        except FloatingPointError as error:
            message = str(error).replace(str(is_late), "")
        else:
            message = trainer.metric_storage["total_loss"].state_dict()
    assert bool(waits) == is_late
    return kit.weights(trainer.model), message, checkpoint_names(str(is_late))


@on_torch
@pytest.mark.parametrize(
    "options",
    [{}, {"bad": 41}, {"bad": 41, "accumulate": 3}, {"bad": 41, "on_nonfinite": "skip"}],
    ids=str,
)
def test_ranks_that_read_late_end_as_those_that_wait(ranks, options):
    late, at_once = (ranks.run(train_late, each, options) for each in (True, False))
    for ours, theirs in zip(late, at_once, strict=True):
        assert_same_bits(ours[0], theirs[0])
        assert ours[1:] == theirs[1:]


def train_in_bfloat16(kit):
    import torch

    trainer = build(kit, kit.mlp(norm=True).to(torch.bfloat16), max_epochs=0, max_iters=1)
    inputs, targets = (torch.tensor(x).float() for x in next(iter(trainer.data_loader)))
    own = ((trainer.model(inputs.bfloat16()).float() - targets) ** 2).mean().item()
    trainer.train()
    statistics = {name: each.float().numpy() for name, each in trainer.model.named_buffers()}
    return own, trainer.metric_storage["total_loss"].latest, statistics


@on_torch
def test_losses_and_statistics_keep_their_bits_in_a_bucket_of_bfloat16(ranks):
    first, second = ranks.run(train_in_bfloat16)
    assert first[1] == second[1] == pytest.approx((first[0] + second[0]) / 2, 1e-7)
    assert_same_bits(first[2], second[2])


def freeze_in_mid_window(kit):
    import torch

    model = kit.mlp(dtype="float64")
    model.register_buffer("strided", torch.zeros(4)[::2][:1])
    trainer = build(kit, model, 40, work_dir=None, accumulate=2)
    trainer.register_hook(hook(before_iter=lambda t: model[0].requires_grad_(t.cur_iter != 3)))
    with patch("neutral_train.backend.helpers._BUCKET_ELEMENTS", 20):
        trainer.train()
    return kit.weights(model)


@on_torch
def test_a_layer_that_is_frozen_in_mid_window_is_still_averaged(ranks):
    first, second = ranks.run(freeze_in_mid_window)
    assert_same_bits(first, second)
    assert_close(first, freeze_in_mid_window(ranks.kit), 1e-9)
