"""Loaders with a mind of their own give each sample once a pass, and resume exactly."""

import random

import numpy as np
import pytest

import neutral_train as nt
from support import kit_for, stop_after


def batches_seen(kit, make_loader, work_dir, stop=None, epochs=4):
    """Each sample's label is its number."""
    seen = [[] for _ in range(epochs)]

    def loss(output, labels):
        seen[trainer.cur_epoch].append(kit.numpy(labels).astype(int).ravel().tolist())
        return output.mean()

    model = kit.sequential(kit.flatten(), kit.deferred_linear(1))
    options = {"max_epochs": epochs, "loss_fn": loss, "work_dir": work_dir}
    trainer = nt.Trainer(model, nt.optim.SGD(0.1), None, make_loader(), **options)
    trainer.register_hook(stop_after(stop))
    trainer.train()
    return seen


def check(kit, make_loader, count, shuffles, stops=(3, 5, 7)):
    nt.set_random_seed(0)
    whole = batches_seen(kit, make_loader, "whole")
    orders = [tuple(n for batch in epoch for n in batch) for epoch in whole]
    assert [sorted(order) for order in orders] == [list(range(count))] * 4
    assert (len(set(orders)) > 2) == shuffles
    for stop in stops:
        nt.set_random_seed(0)
        first = batches_seen(kit, make_loader, str(stop), stop)
        nt.set_random_seed()
        second = batches_seen(kit, make_loader, str(stop))
        assert [a + b for a, b in zip(first, second, strict=True)] == whole


class Buckets:
    def __init__(self, generator, in_place):
        self.generator, self.in_place, self.epoch = generator, in_place, 0
        self.batches = [[0, 1, 2, 3], [4, 5, 6, 7], [8, 9], [10]]

    def __len__(self):
        return 4

    def __iter__(self):
        self.epoch += 1
        batches = self.batches if self.in_place else list(self.batches)
        (self.generator or random.Random(self.epoch)).shuffle(batches)
        return iter(batches)


@pytest.mark.parametrize("in_place", [False, True])
@pytest.mark.parametrize(
    "make", [random.Random, np.random.default_rng, np.random.RandomState, None]
)
def test_a_batch_sampler_with_its_own_generator_or_counter(kit, make, in_place):
    def loader():
        samples = [(np.ones(2, "f"), n) for n in range(11)]
        return kit.native_loader(
            samples,
            1 if kit.name == "torch" else None,
            batch_sampler=Buckets(make and make(1), in_place),
        )

    check(kit, loader, 11, shuffles=True)


@pytest.mark.parametrize("native", [False, True])
def test_a_datasets_own_generator_is_saved(kit, native):
    class Drawing:
        def __init__(self):
            self.generator = np.random.default_rng(0)

        def __len__(self):
            return 9

        def __getitem__(self, index):
            return np.ones(2, "f"), int(self.generator.integers(1000))

    def loader():
        return (kit.native_loader if native else nt.data.Loader)(Drawing(), 3)

    whole = batches_seen(kit, loader, "whole")
    parts = [batches_seen(kit, loader, "parts", stop) for stop in (1, 5, None)]
    assert [a + b + c for a, b, c in zip(*parts, strict=True)] == whole


def write_records(count):
    from mxnet import recordio

    writer = recordio.MXIndexedRecordIO("a.idx", "a.rec", "w")
    for n in range(count):
        writer.write_idx(n, recordio.pack_img((0, float(n), n, 0), np.zeros((4, 4, 3), "u1")))
    writer.close()
    return {
        "path_imgrec": "a.rec",
        "path_imgidx": "a.idx",
        "data_shape": (3, 4, 4),
        "batch_size": 4,
    }


@pytest.mark.needs("mxnet")
@pytest.mark.parametrize("shuffle", [False, True])
@pytest.mark.parametrize("kind", ["records", "unrounded", "prefetched", "pad", "roll_over", "used"])
def test_mxnets_iterators(kind, shuffle):
    kit = kit_for("mxnet")
    from mxnet import io

    def loader():
        if kind in ("pad", "roll_over"):
            return io.NDArrayIter(np.ones((10, 2)), np.arange(10), 4, shuffle, kind)
        records = io.ImageRecordIter(**settings, shuffle=shuffle, round_batch=kind != "unrounded")
        list(records if kind == "used" else ())
        return io.PrefetchingIter(records) if kind == "prefetched" else records

    settings = write_records(10)
    check(kit, loader, 10, shuffle)


@pytest.mark.needs("mxnet")
def test_mxnets_other_iterators_give_whole_passes_to_evaluate():
    kit = kit_for("mxnet")
    import mxnet as mx

    np.savetxt("n.csv", np.arange(10))
    iterators = [
        mx.io.CSVIter(data_csv="n.csv", data_shape=(1,), label_csv="n.csv", batch_size=4),
        mx.image.ImageIter(**write_records(10)),
        mx.image.ImageIter(**write_records(10), last_batch_handle="roll_over"),
    ]
    model = kit.module(lambda net, x: x, layer=kit.linear(1, 1))
    for iterator in iterators:
        means = [nt.evaluate(model, iterator, {"n": lambda _, y: y})["n"] for _ in range(4)]
        assert means == [4.5] * 4
