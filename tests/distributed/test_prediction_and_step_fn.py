import numpy as np
import pytest

import neutral_train as nt
from support import assert_close

ONLY_TORCH = pytest.mark.parametrize("ranks", [("torch", "torchrun")], indirect=True, ids="-".join)


def predict(kit, kind, count):
    nt.barrier()
    seen, data = [], list(np.arange(count, dtype="float32")[:, None])
    model = kit.module(lambda _, x: seen.append(len(x)) or x, layer=kit.linear(1, 1))
    if kind == "sampler":
        from torch.utils.data import DistributedSampler

        loader = kit.native_loader(data, 2, sampler=DistributedSampler(data))
    elif kind == "own data":
        loader = nt.data.Loader([each + nt.get_rank() for each in data], 2, split=False)
    else:
        loader = (kit.native_loader if kind == "native" else nt.data.Loader)(data, 2, shuffle=True)
    found = [] if kind == "one rank" and nt.get_rank() else nt.predict(model, loader)[:, 0].tolist()
    nt.barrier()
    return found, sum(seen)


@pytest.mark.parametrize(("kind", "count"), [("ours", 5), ("ours", 1), ("native", 5)])
def test_the_ranks_share_a_prediction_and_all_get_the_whole(ranks, kind, count):
    found, seen = zip(*ranks.run(predict, kind, count), strict=True)
    assert found == (list(range(count)),) * 2
    assert seen == ((3, 2) if count == 5 else (1, 0))


@pytest.mark.needs("torch")
@ONLY_TORCH
def test_a_distributed_samplers_padding_is_not_predicted(ranks):
    found, seen = zip(*ranks.run(predict, "sampler", 5), strict=True)
    assert found == ([0, 1, 2, 3, 4],) * 2 and sum(seen) == 5


def test_a_rank_that_is_alone_or_has_its_own_data_predicts_all_of_it(ranks):
    assert ranks.run(predict, "one rank", 3) == [([0, 1, 2], 3), ([], 0)]
    assert ranks.run(predict, "own data", 3) == [([0, 1, 2], 3), ([1, 2, 3], 3)]


def train(kit, way, batch_size, work_dir):
    nt.barrier()
    model = given = kit.mlp(dtype="float64")
    if way != "plain":
        given = kit.ops.nn.parallel.DistributedDataParallel(model)

    def step_fn(model, batch):
        net = model.module if way == "past the wrapper" else model
        first, second = net(batch[0]), net(-batch[0])
        return {"loss": ((first - second - batch[1]) ** 2).mean(), "size": first.abs().mean()}

    loader = nt.data.Loader(nt.data.ArrayDataset(*kit.data(21, "float64")), batch_size, True)
    options = {"step_fn": step_fn, "accumulate": 2, "max_epochs": 2, "work_dir": work_dir}
    trainer = nt.Trainer(given, nt.optim.SGD(0.1), None, loader, **options)
    if nt.get_rank():  # It must not wait for the other rank.
        assert nt.debug.diagnose(trainer, overfit_steps=0).ok
    trainer.train()
    return kit.weights(model)


def check_against_one_process(ranks, way):
    expected = train(ranks.kit, "plain", 8, "alone")
    for weights in ranks.run(train, way, 4, "together"):
        assert_close(weights, expected, 1e-12)


def test_a_step_fn_on_two_ranks_equals_one_process(ranks):
    check_against_one_process(ranks, "plain")


@pytest.mark.needs("torch")
@ONLY_TORCH
@pytest.mark.parametrize("way", ["through the wrapper", "past the wrapper"])
def test_a_step_fn_averages_under_the_users_own_wrapper(ranks, way):
    check_against_one_process(ranks, way)
