"""Whatever the loader, the ranks together train on and score each sample once."""

import math
import random
from pathlib import Path

import numpy as np
import pytest
from sklearn.metrics import f1_score, roc_auc_score

import neutral_train as nt
from neutral_train.checkpoint import resume_rule
from support import assert_close, assert_same_bits, checkpoint_names, full_run, hook, stop_after
from support.ranks import Ranks


class Stream:
    def __init__(self, batches):
        self.batches = batches

    def __iter__(self):
        return iter(self.batches)


def fit(kit, loader, work_dir=None, stop=None, model=None, schedule=None, **options):
    options = {"max_epochs": 0 if "max_iters" in options else 2, "loss_fn": "mse"} | options
    model, work_dir = model or kit.mlp(dtype="float64"), work_dir or f"{nt.get_world_size()}"
    trainer = nt.Trainer(
        model, nt.optim.SGD(0.1, 0.5), schedule, loader, work_dir=work_dir, **options
    )
    trainer.register_hook(stop_after(stop))
    trainer.train()
    return kit.weights(model)


def train_on_whole_data(kit, kind):
    size, data = 8 // nt.get_world_size(), kit.data(25, "float64")
    if kind == "list":
        parts = range(0, 24, size)
        return fit(
            kit, [tuple(array[n : min(n + size, 20)] for array in data) for n in parts if n < 20]
        )
    return fit(kit, kit.native_loader(list(zip(*data, strict=True)), size))


@pytest.mark.parametrize("kind", ["native", "list"])
def test_a_loader_that_every_rank_holds_whole_is_split(ranks, kind):
    first, second = ranks.run(train_on_whole_data, kind)
    assert_same_bits(first, second)
    assert_close(first, train_on_whole_data(ranks.kit, kind), 1e-6)


def samples_seen(kit, workers):
    def loss(output, numbers):
        seen.append(kit.numpy(numbers).tolist())
        return output.mean()

    seen, samples = [], [(np.ones(4), n) for n in range(16)]
    loader = kit.native_loader(samples, 4, shuffle=True, num_workers=workers)
    fit(kit, loader, loss_fn=loss, seed=1 + nt.get_rank())
    return np.reshape(seen, (2, 8))


@pytest.mark.parametrize("workers", [0, 1])
def test_a_shuffled_one_is_dealt_out_anew_each_epoch(ranks, workers):
    epochs = np.concatenate(ranks.run(samples_seen, workers), axis=1)
    assert np.sort(epochs).tolist() == [list(range(16))] * 2
    assert epochs[0].tolist() != epochs[1].tolist()


def train_without_a_split(kit, kind):
    if kind == "stream":
        return fit(kit, Stream(kit.batches()))
    if kind == "seeds":
        samples = nt.data.ArrayDataset(*kit.data())
        return fit(kit, nt.data.Loader(samples, 4, shuffle=True, seed=nt.get_rank()))
    loader = kit.native_loader(list(zip(*kit.data(), strict=True)), 4)
    return fit(kit, loader, schedule=nt.schedules.Cosine(2 * len(loader)))


@pytest.mark.parametrize(
    ("kind", "message"),
    [
        ("stream", "cannot be split for you"),
        ("seeds", "shares would overlap"),
        ("schedule", "this run makes 6"),
    ],
)
def test_what_cannot_be_split_and_a_schedule_for_the_whole_are_refused(ranks, kind, message):
    assert all(message in each.message for each in ranks.outcomes(train_without_a_split, kind))


def train_unevenly(kit, has_length, longer_rank, options, work_dir=None, stop=None):
    batches = kit.batches(8, 4, "float64")
    if nt.get_world_size() == 1:
        joined = [
            tuple(map(np.concatenate, zip(batches[n], batches[6 + n], strict=True))) for n in (0, 1)
        ]
        return fit(kit, joined + batches[2:6], **options)
    own = batches[:6] if nt.get_rank() == longer_rank else batches[6:]
    return fit(kit, own if has_length else Stream(own), work_dir, stop, **options)


@pytest.mark.parametrize(
    "case",
    [(True, 0, {}), (True, 1, {"max_iters": 9, "accumulate": 4}), (False, 1, {"accumulate": 4})],
    ids=str,
)
def test_ranks_with_6_and_2_batches_train_on_all_and_resume(ranks, case):
    first, second = ranks.run(train_unevenly, *case)
    assert_same_bits(first, second)
    assert_close(first, train_unevenly(ranks.kit, *case), 1e-6)
    ranks.run(train_unevenly, *case, "parts", 3)
    assert_same_bits(ranks.run(train_unevenly, *case, "parts")[0], first)


def train_on_padded_labels(kit):
    labels = np.array([-100, -100, 1, -100, 0, 1, 1, 0, -100, 1, 1, 1])
    dataset = nt.data.ArrayDataset(kit.data(12, "float64")[0], labels)
    loader = nt.data.Loader(dataset, 4 // nt.get_world_size())
    weights = fit(kit, loader, loss_fn="cross_entropy", accumulate=3)
    whole = fit(
        kit, nt.data.Loader(dataset, 12), f"whole {nt.get_world_size()}", loss_fn="cross_entropy"
    )
    return weights, whole


def test_ranks_and_accumulation_weigh_labels_alike(ranks):
    assert_close(
        ranks.run(train_on_padded_labels)[0][0], train_on_padded_labels(ranks.kit)[1], 1e-6
    )


def score_with_state(kit, kind, count):
    scores, labels = np.random.RandomState(0).rand(count), np.arange(count) % 3 == 0
    samples = [(np.array([1 - s, s], "f"), int(y)) for s, y in zip(scores, labels, strict=True)]
    loader = (
        kit.native_loader(samples, 4)
        if kind == "native"
        else nt.data.Loader(samples, 4, split=kind == "split")
    )
    if kit.name == "torch":
        import torchmetrics

        two = {"task": "multiclass", "num_classes": 2}
        metrics = {
            "score": torchmetrics.AUROC(**two),
            "counts": torchmetrics.ConfusionMatrix(**two),
        }
        expected = roc_auc_score(labels, scores)
    else:
        from mxnet import metric

        metrics, expected = {"score": metric.F1()}, f1_score(labels, scores > 0.5)
    found = nt.evaluate(kit.module(lambda net, x: x, layer=kit.linear(1, 1)), loader, metrics)
    counted = sum(value for name, value in found.items() if name.startswith("counts"))
    return found["score"] == pytest.approx(expected, 1e-5) and counted in (0, count)


@pytest.mark.parametrize(
    ("kind", "count"), [("split", 41), ("split", 3), ("native", 41), ("whole", 9)]
)
def test_a_metric_with_state_sees_each_ranks_samples_once(ranks, kind, count):
    assert ranks.run(score_with_state, kind, count) == [True, True]


def fail_on_rank_1(kit, work_dir, stage, fails=False):
    def fail(trainer):
        kit.uniform()
        if fails and (nt.get_rank(), trainer.cur_iter) == (1, 5):
            raise KeyError("planted")

    trainer = full_run.build(kit, work_dir, seed=3, checkpoint_period=0)
    trainer.register_hook(hook(1, **{stage: fail}))
    trainer.train()
    return trainer.start_iter


@pytest.mark.parametrize(("stage", "saved"), [("before_iter", 5), ("after_iter", 6)])
def test_a_hook_that_raises_on_one_rank_costs_no_update(ranks, stage, saved):
    ranks.run(fail_on_rank_1, "whole", stage)
    kinds = [each.kind for each in ranks.outcomes(fail_on_rank_1, "parts", stage, True)]
    assert kinds == ["DistributedError", "KeyError"]
    assert ranks.run(fail_on_rank_1, "parts", stage) == [saved] * 2
    full_run.assert_same_outcome("parts", "whole")
    assert "may not be exact" not in Path("parts/log_rank0.txt").read_text()


def run_experiment(kit, loss, epochs):
    resume_rule._trained_here.clear()
    own = kit.batches(4, dtype="float64")[nt.get_rank() :: 2]
    return fit(kit, own, "run", loss_fn=loss, max_epochs=epochs)


def test_all_ranks_refuse_or_set_aside_another_experiment(ranks):
    ranks.run(run_experiment, "mse", 2)
    for failure in ranks.outcomes(run_experiment, "l1", 3):
        assert failure.kind == "CheckpointError" and "was mse and is now l1" in failure.message
    weights = ranks.run(run_experiment, "l1", 1)
    assert len(checkpoint_names("run/superseded/1")) == 2 and len(checkpoint_names("run")) == 1
    assert "Epoch: [1]" in Path("run/superseded/1/log_rank1.txt").read_text()
    assert_same_bits(ranks.run(run_experiment, "l1", 1)[1], weights[0])


class Shuffling:
    """Each process has another generator, as when nothing has seeded it."""

    def __init__(self, indices=range(13), size=None):
        self.indices, self.size, self.generator = list(indices), size, random.Random(nt.get_rank())

    def __iter__(self):
        self.generator.shuffle(order := self.indices)
        if self.size is None:
            return iter(order)
        return iter([order[n : n + self.size] for n in range(0, len(order), self.size)])


class Sized(Shuffling):
    def __len__(self):
        return math.ceil(len(self.indices) / (self.size or 1))


def with_sampler(kit, kind):
    samples = [(np.ones(4, "f"), n) for n in range(13)]
    rank, world_size = nt.get_rank(), nt.get_world_size()
    make = kit.native_loader if "native" in kind else nt.data.Loader
    if "batches" in kind:
        size = 1 if (kit.name, make) == ("torch", kit.native_loader) else None
        return make(samples, size, batch_sampler=Sized(size=3))
    if "list" in kind:
        return make(samples, 3, sampler=np.random.RandomState(rank).permutation(13).tolist())
    sampler = Shuffling() if "unsized" in kind else Sized()
    if "share" in kind:
        sampler = Sized(range(rank, 13, world_size))
        vars(sampler).update({"rank": rank, "num_replicas": world_size} if "named" in kind else {})
    return make(samples, 3, sampler=sampler)


def seen_with_sampler(kit, kind, work_dir="whole", stop=None):
    def loss(output, numbers):
        if not trainer.run_state.stream.gave_padding:
            seen[trainer.cur_epoch] += kit.numpy(numbers).tolist()
        return output.mean()

    seen, options = [[], []], {"max_epochs": 2, "loss_fn": loss, "work_dir": work_dir, "seed": 0}
    trainer = nt.Trainer(kit.mlp(), nt.optim.SGD(0.1), None, with_sampler(kit, kind), **options)
    trainer.register_hook(stop_after(stop))
    trainer.train()
    return seen


def mean_with_sampler(kit, kind):
    return nt.evaluate(kit.mlp(), with_sampler(kit, kind), {"n": lambda _, n: n * 1.0})["n"]


@pytest.mark.parametrize(
    "kind",
    [
        *("sized", "unsized", "batches", "named share"),
        *("native", "native batches", "native list", "native share"),
    ],
)
def test_with_a_sampler_the_ranks_take_each_sample_once_and_resume(ranks, kind):
    whole = ranks.run(seen_with_sampler, kind)
    epochs = [first + second for first, second in zip(*whole, strict=True)]
    assert [sorted(each) for each in epochs] == [list(range(13))] * 2
    assert (epochs[0] == epochs[1]) == ("list" in kind)
    before, after = (ranks.run(seen_with_sampler, kind, "parts", stop) for stop in (3, None))
    assert [[a[0] + b[0], a[1] + b[1]] for a, b in zip(before, after, strict=True)] == whole
    assert ranks.run(mean_with_sampler, kind) == [pytest.approx(6)] * 2


def own_loop(kit):
    loader = with_sampler(kit, "sized")
    if nt.get_rank() == 1:
        next(iter(loader))
    nt.barrier()
    return [n for _, numbers in loader for n in numbers.tolist()]


def test_a_loop_of_ones_own_is_split_too_and_one_rank_may_look_alone(ranks):
    assert sorted(np.concatenate(ranks.run(own_loop))) == list(range(13))


def with_distributed_sampler(kit):
    from torch.utils.data import DistributedSampler

    samples = [(np.ones(4, "f"), n) for n in range(13)]
    loader = nt.data.Loader(samples, 3, sampler=DistributedSampler(samples, 2, nt.get_rank()))
    mean = nt.evaluate(kit.mlp(), loader, {"n": lambda _, n: n * 1.0})["n"]
    taken = [n for _, numbers in loader for n in numbers.tolist()]
    return mean, len(loader), taken == list(loader.sampler)


@pytest.mark.needs("torch")
def test_a_distributed_sampler_is_not_split_again_and_its_padding_is_not_scored(pool_of):
    found = Ranks(pool_of("torchrun", 2), "torch").run(with_distributed_sampler)
    assert found == [(pytest.approx(6), 3, True)] * 2


def train_unsplittably(kit, kind):
    if kind == "share":
        return seen_with_sampler(kit, kind)
    loader = kit.native_loader(list(zip(*kit.data(), strict=True)), 4, sampler=Sized(range(24)))
    if kind == "subclass":
        base = type(loader)
        loader.__class__ = type("Own", (base,), {"__iter__": lambda self: base.__iter__(self)})
    return fit(kit, Stream(loader) if kind == "wrapper" else loader, seed=0)


@pytest.mark.parametrize(
    ("kind", "message"),
    [("share", "split=False"), ("wrapper", "cannot be split"), ("subclass", "cannot be split")],
)
def test_a_sampler_that_cannot_be_split_rightly_is_refused(ranks, kind, message):
    assert all(message in each.message for each in ranks.outcomes(train_unsplittably, kind))


def find_a_rate(kit):
    loader = nt.data.Loader(nt.data.ArrayDataset(*kit.data()), 4)
    trainer = nt.Trainer(kit.mlp(), nt.optim.SGD(0.1), None, loader, max_epochs=1, loss_fn="mse")
    nt.debug.find_lr(trainer)


def test_a_range_test_is_refused(ranks):
    assert all("accumulate 2 times" in each.message for each in ranks.outcomes(find_a_rate))
