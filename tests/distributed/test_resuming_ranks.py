import random
from pathlib import Path

import pytest
from safetensors.numpy import load_file

import neutral_train as nt
from support import assert_close, assert_same_bits, differ, full_run, stop_after


class Tally(nt.HookBase):
    """State that differs between the ranks."""

    total = 0.0

    def after_iter(self):
        self.total += random.random()

    def state_dict(self):
        return {"total": self.total}

    def load_state_dict(self, state):
        self.total = state["total"]


def train(kit, work_dir, stop, options):
    trainer = full_run.build(kit, work_dir, **options)
    trainer.register_hooks([tally := Tally(), None if stop is None else stop_after(stop)])
    trainer.train()
    return tally.total, kit.uniform(), trainer.start_iter, kit.weights(trainer.model)


def assert_exact(ranks, stops, options, last="epoch_2"):
    expected = ranks.run(train, "whole", None, options)
    for stop in stops:
        ranks.run(train, "parts", stop, options)
    for resumed, whole in zip(ranks.run(train, "parts", None, options), expected, strict=True):
        assert resumed[:2] == whole[:2] and resumed[2] > stops[-1]
        assert_same_bits(resumed[3], whole[3])
    full_run.assert_same_outcome("parts", "whole", last)
    assert "may not be exact" not in Path("parts/log_rank0.txt").read_text()
    return expected


@pytest.mark.parametrize(
    "options", [{"seed": 3}, {"loader": "native", "native": True}, {"max_iters": 13}], ids=str
)
def test_the_same_number_of_ranks_resumes_to_the_bit(ranks, options):
    last = "iter_12" if "max_iters" in options else "epoch_2"
    first, second = assert_exact(ranks, [1, 3, 6], options, last)
    # A native loader draws from the global generators, for as many samples as its rank has.
    assert (first[0] != second[0]) == ("max_iters" not in options)
    assert_same_bits(first[3], second[3])


@pytest.mark.slow
def test_three_ranks_resume_to_the_bit(three_ranks):
    assert_exact(
        three_ranks, [0, 2], {"seed": 3, "accumulate": 1, "enable_amp": False, "amp_dtype": None}
    )


def masks(kit, seed):
    seen = []

    def loss(net, batch):
        seen.append(kit.numpy(dropped := net.drop(batch)) == 0)
        return net.layer(dropped).mean()

    model = kit.module(loss, drop=kit.dropout(0.5), layer=kit.linear(4, 1))
    batches = [inputs for inputs, _ in kit.batches()]
    nt.Trainer(model, nt.optim.SGD(0.1), None, batches, max_epochs=1, seed=seed).train()
    return seen


def test_ranks_draw_different_numbers_from_one_seed(ranks):
    for first, second in zip(*ranks.run(masks, 0), strict=True):
        assert (first != second).any()


def train_at_one_batch_size(kit, work_dir, stop):
    model = kit.mlp(dtype="float64")
    dataset = nt.data.ArrayDataset(*kit.data(30, "float64"))
    loader = nt.data.Loader(dataset, 8 // nt.get_world_size(), shuffle=True)
    options = {"max_epochs": 4, "loss_fn": "mse", "work_dir": work_dir}
    trainer = nt.Trainer(model, nt.optim.Adam(0.05), None, loader, **options)
    trainer.register_hook(stop_after(stop))
    trainer.train()
    return kit.weights(model)


def test_another_number_of_ranks_continues_with_a_warning(ranks_each_way):
    ranks_each_way.run(train_at_one_batch_size, "mixed", 5)
    train_at_one_batch_size(ranks_each_way.kit, "mixed", 10)
    first, second = ranks_each_way.run(train_at_one_batch_size, "mixed", None)
    assert not differ(first, second)
    assert_close(first, train_at_one_batch_size(ranks_each_way.kit, "single", None), 1e-6)
    log = Path("mixed/log_rank0.txt").read_text()
    assert "ranks was 2 and is now 1" in log and "ranks was 1 and is now 2" in log


def train_on_own_disk(kit, stop):
    return train(kit, f"host_{nt.get_rank()}", stop, {})[2]


def test_hosts_need_not_share_a_disk_and_equal_state_is_stored_once(ranks):
    ranks.run(train_on_own_disk, 1)
    assert ranks.run(train_on_own_disk, None) == [2, 2]
    assert not Path("host_1/checkpoints").exists()
    keys = load_file("host_0/checkpoints/epoch_2.safetensors")
    assert [key for key in keys if key.startswith("processes/1/random")]
    assert not [key for key in keys if key.startswith("processes/1/hooks/EMAHook")]


def load_on_rank_0_alone(kit):
    loader = nt.data.Loader(nt.data.ArrayDataset(*kit.data()), 4)
    trainer = nt.Trainer(kit.mlp(), nt.optim.SGD(0.1), None, loader, max_epochs=1, loss_fn="mse")
    trainer.train()
    if nt.get_rank() == 0:
        trainer.load_checkpoint(auto_resume=True)
    return nt.all_gather(trainer.start_iter)


def test_one_rank_may_load_the_newest_by_itself(ranks):
    assert ranks.run(load_on_rank_0_alone) == [[3, 0]] * 2
