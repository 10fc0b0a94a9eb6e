import os

import pytest

import neutral_train as nt
from neutral_train.errors import CheckpointError
from support import assert_same_bits, checkpoint_names, stop_after

SCORES = [5, 3, 4, 1, 3, 2]


def train(kit, work_dir, stop, seed=0):
    """Each host has a disk of its own, and rank 1 other base weights until it gets rank 0's."""
    base, seen = kit.linear(4, 8, seed=seed + nt.get_rank()), {}
    nt.freeze_module(base)
    model = kit.sequential(base, kit.tanh(), kit.linear(8, 2))
    loader = nt.data.Loader(nt.data.ArrayDataset(*kit.data()), 4)
    options = {"max_iters": 6, "loss_fn": "mse", "checkpoint_frozen": False}
    options["work_dir"] = work_dir and f"{work_dir}_{nt.get_rank()}"
    trainer = nt.Trainer(model, nt.optim.Adam(0.05), None, loader, **options)

    def evaluate():
        seen[trainer.cur_iter] = kit.weights(model)
        return {"score": SCORES[trainer.cur_iter]}

    best = nt.BestCheckpointHook("score", "min", keep=2, restore=True)
    trainer.register_hooks([nt.EMAHook(0.5), nt.EvalHook(1, evaluate), best, stop_after(stop)])
    try:
        trainer.train()
    except CheckpointError as error:
        return str(error)
    return kit.weights(model), seen


def test_every_rank_verifies_resumes_and_restores(ranks):
    (_, seen), (in_memory, _) = ranks.run(train, None, None)
    assert_same_bits(in_memory, seen[3])
    assert os.listdir() == []
    ranks.run(train, "host", 3)
    assert all("other values for 0." in each for each in ranks.run(train, "host", None, 9))
    for restored, seen_since in ranks.run(train, "host", None):
        assert_same_bits(restored, seen[3])
        assert_same_bits(seen_since[5], seen[5])
    assert checkpoint_names("host_0")[:2] == ["best.iter_5.safetensors", "best.safetensors"]


def register_on_rank_0(kit):
    loader = nt.data.Loader(nt.data.ArrayDataset(*kit.data()), 4)
    trainer = nt.Trainer(kit.mlp(), nt.optim.SGD(0.1), None, loader, max_iters=1, loss_fn="mse")
    if nt.get_rank() == 0:
        trainer.register_hook(nt.BestCheckpointHook("total_loss", "min", restore=True))
    with pytest.raises(nt.errors.NeutralTrainError, match="on every rank"):
        trainer.train()


def test_a_restore_on_one_rank_alone_is_refused(ranks):
    ranks.run(register_on_rank_0)
