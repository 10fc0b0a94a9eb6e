import multiprocessing
import os
import random
import signal
from collections import namedtuple

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from neutral_train.data import ArrayDataset, Loader
from neutral_train.errors import DataError


class Computed:
    def __init__(self, function, length=10):
        self.function, self.length = function, length

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        return self.function(index)


def lists(loader):
    return [batch.tolist() for batch in loader]


@given(st.integers(0, 30), st.integers(1, 9), st.booleans(), st.booleans(), st.integers(0, 9))
def test_a_pass_holds_each_sample_once(length, size, shuffle, drop_last, seed):
    loader = Loader(range(length), size, shuffle, seed=seed, drop_last=drop_last)
    batches = lists(loader)
    seen = [index for batch in batches for index in batch]
    assert len(batches) == len(loader)
    assert len(set(seen)) == len(seen) == length - (length % size if drop_last else 0)
    assert all(len(batch) == size for batch in batches[:-1])
    assert shuffle or seen == sorted(seen)


def test_each_epoch_and_seed_has_its_own_order():
    loader = Loader(range(20), 20, shuffle=True)
    first, second = lists(loader), lists(loader)
    assert first != second != lists(Loader(range(20), 20, shuffle=True, seed=1))
    loader.set_epoch(0)
    assert lists(loader) == first


def test_augmentation_is_the_same_with_any_number_of_workers():
    dataset = Computed(lambda index: np.array([index, np.random.rand(), random.random()]))
    passes = []
    for workers in (0, 1, 3):
        loader = Loader(dataset, 3, shuffle=True, workers=workers)
        passes.append(lists(loader) + lists(loader))
    assert passes[0] == passes[1] == passes[2]
    draws = [draw for batch in passes[0] for sample in batch for draw in sample[1:]]
    assert len(set(draws)) == 40
    assert not multiprocessing.active_children()


def test_a_frameworks_own_random_numbers_are_seeded_too(kit):
    import importlib

    package = importlib.import_module({"torch": "torch.utils", "mxnet": "mxnet.gluon"}[kit.name])

    class Noise(Computed, package.data.Dataset):
        pass

    dataset = Noise(lambda index: kit.array(np.array([kit.uniform()])), 6)
    alone = lists(Loader(dataset, 2))
    assert alone == lists(Loader(dataset, 2, workers=2))
    assert len(np.unique(alone)) == 6


def test_loading_leaves_the_global_generators_alone():
    def draws(loader):
        np.random.seed(1)
        random.seed(1)
        list(loader)
        return np.random.rand(), random.random()

    assert draws(Loader(Computed(lambda index: np.random.rand() + random.random()), 4)) == draws([])


def test_seeking_loads_no_earlier_sample():
    loaded = []
    loader = Loader(Computed(lambda index: loaded.append(index) or index), 3, shuffle=True)
    whole = lists(loader)
    loaded.clear()
    loader.set_epoch(0)
    loader.seek(2)
    assert lists(loader) == whole[2:]
    assert loaded == whole[2] + whole[3]
    assert len(lists(loader)) == 4


def test_nested_samples_keep_their_containers():
    Box = namedtuple("Box", "corner name")
    [batch] = Loader([{"box": Box(np.full(2, n), f"#{n}"), "label": n} for n in range(3)], 3)
    assert batch["box"].corner.tolist() == [[0, 0], [1, 1], [2, 2]]
    assert (batch["box"].name, batch["label"].tolist()) == (["#0", "#1", "#2"], [0, 1, 2])


def test_an_array_dataset_gives_the_batches_of_a_list():
    x, y = np.arange(14.0).reshape(7, 2), np.arange(7)
    fast, plain = Loader(ArrayDataset(x, y), 3, True), Loader(list(zip(x, y, strict=True)), 3, True)
    np.testing.assert_equal(list(fast), list(plain))


def test_samples_of_unequal_shape_need_a_collate():
    ragged = [{"boxes": np.zeros((n, 4))} for n in (1, 2)]
    with pytest.raises(DataError, match=r"sample\['boxes'\].*\(1, 4\), \(2, 4\).*collate"):
        list(Loader(ragged, 2))
    assert list(Loader(ragged, 2, collate=len)) == [2]


def test_a_workers_error_arrives_with_its_traceback():
    with pytest.raises(ZeroDivisionError) as caught:
        list(Loader(Computed(lambda index: 1 / (index - 7)), 2, workers=2))
    assert "in __getitem__" in str(caught.value.__cause__)
    assert not multiprocessing.active_children()


def test_a_killed_worker_is_an_error_not_a_hang():
    dataset = Computed(lambda index: os.kill(os.getpid(), signal.SIGKILL) if index == 5 else index)
    with pytest.raises(DataError, match="died with exit code -9"):
        list(Loader(dataset, 2, workers=2))


def test_an_abandoned_pass_ends_its_workers():
    batches = iter(Loader(Computed(lambda index: np.zeros(100_000), 100), 2, workers=2))
    next(batches)
    assert len(multiprocessing.active_children()) == 2
    del batches
    assert not multiprocessing.active_children()
