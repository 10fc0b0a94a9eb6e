import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import neutral_train as nt
from support import jsonl_points


def expected_error(kit, count):
    inputs, targets = kit.data(count, "float64")
    outputs = kit.numpy(kit.mlp(dtype="float64")(kit.array(inputs)))
    return pytest.approx(np.mean((outputs - targets) ** 2), rel=1e-12)


def loader_of(kit, count, batch_size):
    return nt.data.Loader(nt.data.ArrayDataset(*kit.data(count, "float64")), batch_size)


def evaluate(kit, count, batch_size, on_ranks=(0, 1)):
    model, seen, score = kit.mlp(dtype="float64"), [], None

    def mse(outputs, targets):
        seen.append(len(targets))
        return ((outputs - targets) ** 2).mean()

    if nt.get_rank() in on_ranks:
        score = nt.evaluate(model, loader_of(kit, count, batch_size), mse)["mse"]
    nt.barrier()
    return score, sum(seen)


@pytest.mark.parametrize(("count", "batch_size"), [(5, 1), (5, 2), (5, 8), (1, 2)])
def test_each_sample_counts_once(ranks, count, batch_size):
    expected = expected_error(ranks.kit, count)
    assert ranks.run(evaluate, count, batch_size) == [
        (expected, (count + 1) // 2),
        (expected, count // 2),
    ]


def test_one_rank_that_evaluates_by_itself_gets_every_sample(ranks):
    assert ranks.run(evaluate, 5, 2, [1]) == [(None, 0), (expected_error(ranks.kit, 5), 5)]


def evaluate_with_a_sampler(kit):
    from torch.utils.data import DataLoader, DistributedSampler

    nt.barrier()
    dataset = list(zip(*kit.data(5, "float64"), strict=True))
    loader = DataLoader(dataset, 2, sampler=DistributedSampler(dataset))
    return nt.evaluate(kit.mlp(dtype="float64"), loader, "mse")["mse"], len(loader.sampler)


@pytest.mark.needs("torch")
@pytest.mark.parametrize("ranks", [("torch", "torchrun")], indirect=True, ids="-".join)
def test_a_distributed_sampler_loses_its_padding_for_the_time(ranks):
    assert ranks.run(evaluate_with_a_sampler) == [(expected_error(ranks.kit, 5), 3)] * 2


def evaluate_by_a_plain_loop(kit, way):
    model, loader = kit.mlp(dtype="float64"), loader_of(kit, 5, 2)

    def by_hand():
        if way == "rank 0 works" and nt.get_rank():
            return None
        errors = [(kit.numpy(model(kit.array(x))) - y) ** 2 for x, y in loader]
        return {"error": np.concatenate(errors).mean(), "count": len(np.concatenate(errors))}

    trainer = nt.Trainer(model, nt.optim.SGD(0), None, loader, max_epochs=1, loss_fn="mse")
    if way != "rank 0 has the hook" or nt.is_main_process():
        trainer.register_hook(nt.EvalHook(1, by_hand))
    trainer.train()


@pytest.mark.parametrize("way", ["all", "rank 0 has the hook", "rank 0 works"])
def test_an_eval_hook_written_for_one_process_gives_that_score(ranks, way):
    ranks.run(evaluate_by_a_plain_loop, way)
    assert jsonl_points()["error"] == [(1, expected_error(ranks.kit, 5))]
    assert jsonl_points()["count"] == [(1, 5)]  # It is no mean.


@given(st.integers(1, 40), st.integers(1, 5), st.integers(2, 4), st.booleans())
def test_the_loaders_of_all_ranks_make_up_one_process_batches(count, size, num_ranks, drop_last):
    def batches(batch_size, **options):
        loader = nt.data.Loader(range(count), batch_size, True, drop_last=drop_last, **options)
        return len(loader), [batch.tolist() for batch in loader]

    length, whole = batches(size * num_ranks)
    joined = [[] for _ in whole]
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("WORLD_SIZE", str(num_ranks))
        for rank in range(num_ranks):
            patch.setenv("RANK", str(rank))
            own_length, own = batches(size)
            assert own_length == length and all(0 < len(batch) <= size for batch in own)
            assert batches(size * num_ranks, split=False) == (length, whole)
            for position, batch in enumerate(own):
                joined[position] += batch
    assert joined == whole


def evaluate_through_a_helper(kit):
    def score(count):
        return nt.evaluate(kit.mlp(dtype="float64"), loader_of(kit, count, 2), "mse")["mse"]

    own = score(7) if nt.is_main_process() else None
    shared = score(5)
    nt.barrier()
    return own, shared


def test_an_evaluation_on_one_rank_is_not_mixed_with_the_next(ranks):
    seven, five = expected_error(ranks.kit, 7), expected_error(ranks.kit, 5)
    assert ranks.run(evaluate_through_a_helper) == [(seven, five), (None, five)]
