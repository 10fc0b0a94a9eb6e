import dataclasses
from collections import OrderedDict, UserDict, defaultdict, namedtuple

import numpy as np
import pytest

import neutral_train as nt
from support import assert_same_bits, kit_for

Pair = namedtuple("Pair", "x y")


@dataclasses.dataclass(frozen=True)
class Sample:
    image: object
    path: str


def nested_batch(kit):
    ones = np.ones((2, 3), np.float32)
    return {
        "list": [kit.array(ones), "text", 3],
        "pair": Pair(ones, (kit.array(np.arange(2)),)),
        "sample": Sample(ones, "a.png"),
        "ordered": OrderedDict(label=np.array([2**24 + 1, 0])),
        "default": defaultdict(list, mask=ones > 0),
        "user": UserDict(x=ones),
        "names": np.array(["a", "b"]),
    }


def check_placed(kit, batch):
    arrays = [
        batch["list"][0],
        batch["pair"].x,
        batch["pair"].y[0],
        batch["sample"].image,
        batch["ordered"]["label"],
        batch["default"]["mask"],
        batch["user"]["x"],
    ]
    assert [kit.device_of(array) for array in arrays] == [kit.other_device] * 7
    assert "int64" in str(batch["ordered"]["label"].dtype)
    assert {key: type(value) for key, value in batch.items()} == {
        key: type(value) for key, value in nested_batch(kit).items()
    }
    assert (batch["list"][1:], batch["sample"].path) == (["text", 3], "a.png")
    assert batch["default"].default_factory is list
    assert batch["names"].tolist() == ["a", "b"]


class Seen(Exception):
    """Ends the step early: PyTorch's meta device has no values to read."""


def test_every_array_follows_the_model_in_training(kit, trainer_for):
    def forward(self, batch):
        check_placed(kit, batch)
        raise Seen

    original = nested_batch(kit)
    model = kit.module(forward, layer=kit.linear(3, 1))
    trainer = trainer_for(model, loader=[original], loss_fn=None, device=kit.other_device)
    with pytest.raises(Seen):
        trainer.train()
    assert isinstance(original["user"]["x"], np.ndarray)
    assert isinstance(original["default"]["mask"], np.ndarray)


def test_every_array_follows_the_model_in_evaluation(kit, trainer_for):
    def metric(output, labels):
        check_placed(kit, labels)
        assert kit.device_of(output) == kit.other_device
        return 1.0

    model = trainer_for(device=kit.other_device).model
    batches = [(kit.data(2)[0], nested_batch(kit))]
    assert nt.evaluate(model, batches, metric) == {"metric": 1.0}


@pytest.mark.parametrize(("given", "model_type"), [("float64", "float32"), ("float32", "float64")])
def test_numpy_floats_take_the_models_type(kit, trainer_for, given, model_type):
    trainer = trainer_for(kit.mlp(dtype=model_type), loader=kit.batches(dtype=given))
    assert [kit.numpy(array).dtype for array in trainer.next_batch()] == [model_type] * 2


def test_awkward_numpy_arrays_arrive_whole(kit, trainer_for):
    read_only = np.arange(6.0).reshape(2, 3)
    read_only.flags.writeable = False
    batch = [read_only, read_only[:, ::-1].T, np.arange(3, dtype=">i2"), np.array([2**40 + 1])]
    placed = trainer_for(loader=[batch]).next_batch()
    assert [kit.numpy(array).tolist() for array in placed] == [array.tolist() for array in batch]


@pytest.mark.needs("torch", "mxnet")
def test_the_other_frameworks_loader_works(kit, trainer_for):
    other = kit_for({"torch": "mxnet", "mxnet": "torch"}[kit.name])
    loader = other.native_loader(list(zip(*kit.data(), strict=True)), 8)
    foreign, plain = trainer_for(loader=loader), trainer_for(work_dir="plain")
    foreign.train()
    plain.train()
    assert_same_bits(kit.weights(foreign.model), kit.weights(plain.model))
