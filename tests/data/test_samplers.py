"""The Loader keeps its promises with any sampler."""

import itertools
import random
from collections import defaultdict

import numpy as np
import pytest

import neutral_train as nt
from neutral_train.data import Loader, sampling
from neutral_train.errors import CheckpointError, DataError, UsageError
from support import hook, kit_for, stop_after

COUNT = 11


class Augmented:
    def __len__(self):
        return COUNT

    def __getitem__(self, index):
        return np.ones(2, "f"), np.array([index, np.random.randint(10**6)])


class Own:
    """No length, no `set_epoch`, and a generator of its own."""

    def __init__(self, seed=None):
        self.generator = random.Random(seed)

    def __iter__(self):
        yield from self.generator.sample(range(COUNT), COUNT)


class ByEpoch:
    def set_epoch(self, epoch):
        self.epoch = epoch

    def __len__(self):
        return COUNT

    def __iter__(self):
        return iter(np.random.default_rng(self.epoch).permutation(COUNT))


class FixedBuckets:
    """Shuffles its buckets and a list of (bucket, start) in place, as GluonNLP's does."""

    def __init__(self):
        self._buckets = [list(range(7)), list(range(7, COUNT))]
        self._batches = [(0, 0), (0, 3), (0, 6), (1, 0), (1, 3)]

    def __len__(self):
        return len(self._batches)

    def __iter__(self):
        for each in (self._batches, *self._buckets):
            np.random.shuffle(each)
        for bucket, start in self._batches:
            yield self._buckets[bucket][start : start + 3]


class BucketsByKey:
    """It also fills one list again and again."""

    def __init__(self):
        self.buckets = defaultdict(list, short=np.arange(6), long=np.arange(6, COUNT))

    def __iter__(self):
        batch = []
        for bucket in self.buckets.values():
            np.random.shuffle(bucket)
            for start in (0, 3):
                batch[:] = bucket[start : start + 3]
                yield batch


def native(name):
    kit_for("mxnet" if name.startswith("gluon") else "torch")
    if name.startswith("gluon"):
        from mxnet.gluon import data

        order = data.RandomSampler(COUNT)
        return order if name == "gluon" else data.BatchSampler(order, 3, "rollover")
    import torch
    from torch.utils import data

    if name == "grouped":
        from transformers.trainer_pt_utils import LengthGroupedSampler

        return LengthGroupedSampler(3, lengths=[n % 3 for n in range(COUNT)])
    seeded = torch.Generator().manual_seed(1)
    return {
        "weighted": data.WeightedRandomSampler(range(1, COUNT + 1), 10),
        "subset": data.SubsetRandomSampler(range(1, COUNT), seeded),
        "distributed": data.DistributedSampler(range(COUNT), 1, 0),
        "torch batches": data.BatchSampler(data.RandomSampler(range(COUNT)), 3, False),
    }[name]


OWN = {"own": lambda: Own(1), "epoch": ByEpoch, "fixed batches": FixedBuckets}
OWN["keyed batches"] = BucketsByKey
NAMES = [
    *OWN,
    *(pytest.param(name, marks=pytest.mark.needs("mxnet")) for name in ("gluon", "gluon batches")),
    *(
        pytest.param(name, marks=pytest.mark.needs("torch"))
        for name in ("weighted", "subset", "distributed", "grouped", "torch batches")
    ),
]


def loader_with(name, **options):
    sampler = OWN[name]() if name in OWN else native(name)
    if name.endswith("batches"):
        return Loader(Augmented(), batch_sampler=sampler, **options)
    return Loader(Augmented(), 3, sampler=sampler, **options)


def passes(loader, count=3):
    return [[labels.tolist() for _, labels in loader] for _ in range(count)]


def trained_on(kit, loader, work_dir="run", stop=None, also=None, **options):
    def loss(output, labels):
        seen.append(kit.numpy(labels).tolist())
        return output.mean()

    seen, options = [], options or {"max_epochs": 3}
    options |= {"loss_fn": loss, "work_dir": work_dir, "checkpoint_period": 0}
    trainer = nt.Trainer(kit.linear(2, 1), nt.optim.SGD(0.1), None, loader, **options)
    trainer.register_hooks([stop_after(stop), also])
    trainer.train()
    return seen


def indices(batches):
    return [index for batch in batches for index, _ in batch]


@pytest.mark.parametrize("name", NAMES)
def test_the_order_is_new_each_epoch_and_the_same_with_workers(name):
    nt.set_random_seed(1)
    alone = passes(loader_with(name))
    drawn = np.random.rand()
    assert len({tuple(indices(each)) for each in alone}) == 3
    nt.set_random_seed(2)
    assert passes(loader_with(name, workers=2), 2) == alone[:2]
    assert drawn == np.random.RandomState(1).rand()


@pytest.mark.parametrize("name", NAMES)
def test_a_resume_is_exact(kit, name, warnings_logged):
    whole = trained_on(kit, loader_with(name), "whole")
    parts = [trained_on(kit, loader_with(name), "parts", stop) for stop in (1, 3, 5, None)]
    assert all(parts) and list(itertools.chain(*parts)) == whole
    assert not [text for text in warnings_logged() if "exact" in text]


@pytest.mark.needs("torch")
@pytest.mark.parametrize("drop_last", [False, True])
def test_the_batches_are_those_of_pytorchs_loader(drop_last):
    from torch.utils.data import DataLoader

    for make in (lambda: native("subset"), lambda: Own(3), lambda: [4, 4, 0, 9]):
        ours, theirs = (
            kind(range(COUNT), 3, sampler=make(), drop_last=drop_last)
            for kind in (Loader, DataLoader)
        )
        for _ in range(2):
            assert [batch.tolist() for batch in ours] == [batch.tolist() for batch in theirs]
    assert len(ours) == len(theirs)


def test_a_sample_that_is_drawn_again_is_augmented_anew():
    for options in ({"batch_size": 2, "sampler": [5] * 4}, {"batch_sampler": [[5, 5], (5, 5)]}):
        [batches] = passes(Loader(Augmented(), **options), 1)
        assert len({noise for batch in batches for _, noise in batch}) == 4


def test_a_resume_is_exact_after_an_evaluation_on_the_same_loader(kit):
    def run(*arguments):
        loader = Loader(Augmented(), 3, sampler=Own(1))
        return trained_on(kit, loader, *arguments, also=hook(after_update=lambda _: list(loader)))

    assert run("parts", 5) + run("parts") == run("whole")


def test_an_order_that_cannot_be_drawn_again_still_gives_each_sample_once(kit, warnings_logged):
    class Unrepeatable:
        def __iter__(self):
            return iter(np.random.default_rng().permutation(COUNT))

    first, second = (
        trained_on(kit, Loader(Augmented(), 2, sampler=Unrepeatable()), stop=stop, max_epochs=1)
        for stop in (2, None)
    )
    assert sorted(indices(first + second)) == list(range(COUNT))
    assert any("finished in the saved one" in text for text in warnings_logged())


def test_an_endless_sampler_trains_and_resumes(kit, monkeypatch):
    class Endless(Own):
        def __iter__(self):
            while True:
                yield from super().__iter__()

    monkeypatch.setattr(sampling, "_SMALLEST_CHUNK", 1)
    parts = [
        trained_on(kit, Loader(Augmented(), 4, sampler=Endless(1)), stop=stop, max_iters=16)
        for stop in (5, 8, None)
    ]
    assert indices(itertools.chain(*parts)) == list(itertools.islice(Endless(1), 64))


def test_looking_at_the_batches_leaves_a_sampler_as_it_was(kit):
    look = hook(before_train=lambda trainer: trainer.run_state.stream.peek(2))
    expected = trained_on(kit, loader_with("fixed batches"), "plain")
    assert trained_on(kit, loader_with("fixed batches"), also=look) == expected


@pytest.mark.parametrize(
    ("before", "now", "message"),
    [
        ({"sampler": range(8)}, {"sampler": range(3, 11)}, "samples are others"),
        ({"shuffle": True}, {"sampler": ByEpoch()}, "sampler was none and is now ByEpoch"),
    ],
)
def test_another_sampler_is_another_experiment(kit, before, now, message):
    trained_on(kit, Loader(Augmented(), 3, **before), stop=1)
    with pytest.raises(CheckpointError, match=message):
        trained_on(kit, Loader(Augmented(), 3, **now))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, "batch_size must be"),
        ({"batch_size": 2, "sampler": [0], "shuffle": True}, "leave out shuffle"),
        ({"batch_size": 2, "batch_sampler": [[0]]}, "leave out batch_size"),
        ({"sampler": [0], "batch_sampler": [[0]], "drop_last": True}, "sampler and drop_last"),
        ({"batch_size": 2, "sampler": iter([0])}, "runs only once"),
        ({"batch_sampler": ([n] for n in range(2))}, "runs only once"),
        ({"batch_size": 2, "sampler": Own}, "must be an iterable"),
        ({"batch_size": 2, "sampler": [[0, 1]]}, "pass it as batch_sampler"),
        ({"batch_size": 2, "sampler": np.array([True, False])}, "whole numbers"),
        ({"batch_sampler": [0, 1]}, "pass it as sampler"),
    ],
)
def test_what_makes_no_sense_is_refused(options, message):
    with pytest.raises(UsageError, match=message):
        list(Loader(range(4), **options))


def test_an_iterator_inside_a_sampler_is_found_out_at_the_second_pass():
    class Wrapping:
        inner = iter(range(4))

        def __iter__(self):
            return self.inner

    loader = Loader(range(4), 2, sampler=Wrapping())
    assert len(list(loader)) == 2
    with pytest.raises(DataError, match="runs only once"):
        list(loader)
