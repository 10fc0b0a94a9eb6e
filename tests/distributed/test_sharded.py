"""A model that the user has sharded with `fully_shard`, against one process."""

import shutil
from pathlib import Path
from unittest.mock import patch

import numpy as np
import pytest
from safetensors.numpy import load_file

import neutral_train as nt
from support import assert_close, assert_same_bits, checkpoint_names, hook, jsonl_points, stop_after
from support.ranks import Ranks, launch, torchrun

TORCH = [pytest.param(("torch", "torchrun"), marks=pytest.mark.needs("torch"), id="torch")]
on_two = pytest.mark.parametrize("ranks", TORCH, indirect=True)
on_three = pytest.mark.parametrize("three_ranks", TORCH, indirect=True)


def new_model(how="whole", dropout=0.0, dtype="float64"):
    """Its lengths are odd, and one is 1, so that some ranks hold less of a weight or none."""
    import torch
    from torch import nn

    class Net(nn.Module):
        def __init__(self):
            super().__init__()
            self.first = nn.Sequential(nn.Linear(4, 7), nn.LayerNorm(7), nn.Dropout(dropout))
            self.twice, self.tied = nn.Linear(7, 7), nn.Linear(7, 7)
            self.gate, self.last = nn.Linear(7, 1), nn.Linear(7, 3)
            self.tied.weight = self.twice.weight
            self.register_buffer("shift", torch.ones(3))

        def forward(self, x):
            x = self.tied(self.twice(self.first(x)).tanh())
            return self.last(x) * self.gate(x).sigmoid() + self.shift

    torch.manual_seed(0)
    return shard(Net().to(getattr(torch, dtype)), how)


def shard(model, how):
    if how is None or (nt.get_world_size() == 1 and how != "one"):
        return model
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard
    from torch.distributed.tensor import Shard

    nt.barrier()
    size = nt.get_world_size()
    names = {"mesh_dim_names": ("copies", "parts")} if how == "replicas" else {}
    mesh = init_device_mesh("cpu", (size, 1) if names else (size,), **names)
    columns = {"shard_placement_fn": lambda p: Shard(p.ndim - 1) if p.shape[-1] == 4 else None}
    fully_shard(model.first, mesh=mesh, **columns if how == "columns" else {})
    fully_shard(model.last, mesh=mesh)
    return model if how == "partly" else fully_shard(model, mesh=mesh)


def weights(model):
    state = model.state_dict().items()
    return {
        n: (x.full_tensor() if hasattr(x, "full_tensor") else x).numpy().copy() for n, x in state
    }


def loader_of(count=50, dtype="float64", bad=None):
    inputs = np.random.RandomState(1).randn(count, 4).astype(dtype)
    labels = np.where(np.arange(count) % 5, inputs[:, :3].argmax(1), -100)
    if bad is not None:
        inputs[bad, 0] = np.nan
    return nt.data.Loader(nt.data.ArrayDataset(inputs, labels), 6 // nt.get_world_size())


def build(model, loader=None, native=False, kind=nt.Trainer, **options):
    import torch

    optimizer = torch.optim.SGD(model.parameters(), 0.1, 0.9) if native else nt.optim.AdamW(0.05)
    work_dir = str(nt.get_world_size())
    options = {"max_epochs": 2, "loss_fn": "cross_entropy", "work_dir": work_dir} | options
    return kind(model, optimizer, None, loader or loader_of(), **options)


def train(kit, how, options):
    model, options = new_model(how), dict(options)
    held_out, loader = loader_of(7), loader_of(bad=options.pop("bad", None))
    trainer, ema = build(model, loader, log_period=1, **options), nt.EMAHook(0.5)
    evaluation = nt.EvalHook(1, lambda: nt.evaluate(model, held_out, "cross_entropy"))
    trainer.register_hooks([ema, evaluation])
    trainer.train()
    with ema.averaged():
        averages = {f"average {name}": each for name, each in weights(model).items()}
        model(trainer.next_batch()[0])
    return weights(model) | averages | {"predicted": nt.predict(model, held_out)}


def assert_like_one_process(ranks, how, options):
    first, *others = ranks.run(train, how, options)
    for other in others:
        assert_same_bits(other, first)
    assert_close(first, train(None, how, options), 1e-6)
    ours, theirs = jsonl_points(str(1 + len(others))), jsonl_points("1")
    for name in theirs.keys() - {"iter_time", "data_time"}:
        np.testing.assert_allclose(ours[name], theirs[name], rtol=1e-6, err_msg=name)
    saved = nt.read_checkpoint(str(1 + len(others)))
    assert_same_bits(saved.weights, {name: first[name] for name in saved.weights})


CLIPPED = {"accumulate": 2, "clip_grad_norm": 0.1}


@on_two
@pytest.mark.parametrize(
    ("how", "options"),
    [
        ("whole", CLIPPED),
        ("whole", {"native": True, "clip_grad_value": 0.01, "bad": 16, "on_nonfinite": "skip"}),
        ("partly", CLIPPED),
        ("columns", CLIPPED),
        ("replicas", CLIPPED),
    ],
    ids=str,
)
def test_two_ranks_equal_one_process(ranks, how, options):
    assert_like_one_process(ranks, how, options)


@pytest.mark.slow
@on_three
def test_three_ranks_equal_one_process(three_ranks):
    assert_like_one_process(three_ranks, "whole", CLIPPED)


def freeze_after_a_call(kit):
    import torch

    def look_and_freeze(trainer):
        with torch.no_grad():
            model(torch.ones(1, 4).double())
        if trainer.cur_iter == 2:
            nt.freeze_module(model.gate)

    model, options = new_model(), {"max_epochs": 1, "loss_fn": "cross_entropy", "work_dir": None}
    trainer = nt.Trainer(model, nt.optim.SGD(0.1, 0.9), None, loader_of(), **options)
    trainer.register_hook(hook(after_iter=look_and_freeze))
    trainer.train()
    return weights(model)


@on_two
def test_a_hook_that_calls_the_model_and_then_freezes_a_part(ranks):
    assert_close(ranks.run(freeze_after_a_call)[0], freeze_after_a_call(None), 1e-6)


def train_in_low_precision(kit, how, low_type):
    model = new_model(how, dtype="float32")
    options = {"enable_amp": True, "amp_dtype": low_type, "native": True, "clip_grad_norm": 1}
    # With a step of one's own, whole replicas scale their losses as sharded ranks do.
    own = type("Own", (nt.Trainer,), {"update": lambda self, **k: nt.Trainer.update(self, **k)})
    kind = nt.Trainer if how else own
    trainer = build(model, loader_of(dtype="float32"), kind=kind, work_dir=None, **options)
    trainer.train()
    return weights(model), trainer.run_state.guard.num_skipped


@on_two
@pytest.mark.parametrize("low_type", ["bfloat16", "float16"])
def test_mixed_precision_equals_that_of_whole_replicas(ranks, low_type):
    ours, theirs = (ranks.run(train_in_low_precision, how, low_type)[0] for how in ("whole", None))
    assert ours[1] == theirs[1] and bool(ours[1]) == (low_type == "float16")
    for name, values in theirs[0].items():
        np.testing.assert_allclose(ours[0][name], values, atol=5e-3, err_msg=name)


class Copies(nt.HookBase):
    """Keeps sharded arrays under names of its own."""

    sums = None

    def after_update(self):
        now = [p.detach() for p in self.trainer.model.parameters()]
        self.sums = [a + b for a, b in zip(self.sums or now, now, strict=True)]

    def state_dict(self):
        return {"sums": self.sums}

    def load_state_dict(self, state):
        self.sums = state["sums"]


def train_until(kit, stop, dropout=0.0, work_dir="run"):
    model, ema = new_model("whole", dropout), nt.EMAHook(0.5)
    trainer = build(model, work_dir=work_dir, seed=0, **CLIPPED)
    trainer.register_hooks(
        [ema, copies := Copies() if dropout else None, stop and stop_after(stop)]
    )
    trainer.train()
    with ema.averaged():
        found = {f"average {name}": each for name, each in weights(model).items()}
    sums = {"sum": copies.sums[0].full_tensor().numpy()} if copies else {}
    return trainer.start_iter, found | weights(model) | sums


@on_two
def test_a_resume_is_exact(ranks):
    ranks.run(train_until, 5, 0.3)
    (start, resumed), _ = ranks.run(train_until, None, 0.3)
    assert start == 6
    assert_same_bits(resumed, ranks.run(train_until, None, 0.3, "whole")[0][1])


@on_two
def test_a_run_goes_on_in_one_process_and_sharded_again(ranks):
    ranks.run(train_until, 3)
    assert train_until(None, 10)[0] == 4
    (start, found), _ = ranks.run(train_until, None)
    assert start == 11
    assert_close(found, train_until(None, None, work_dir="whole")[1], 1e-6)


@pytest.mark.slow
@on_two
@on_three
def test_a_run_goes_on_with_three_ranks(ranks, three_ranks):
    ranks.run(train_until, 3)
    start, found = three_ranks.run(train_until, None)[0]
    assert start == 4
    assert_close(found, train_until(None, None, work_dir="whole")[1], 1e-6)


def save_and_load(kit):
    from neutral_train.backend.contracts import Shard
    from neutral_train_torch.sharded import ShardedModel

    model = new_model()
    (trainer := build(model)).train()
    trainer.save_checkpoint("mine.safetensors")
    nt.barrier()
    given, load = [], ShardedModel.load_state
    with patch.object(ShardedModel, "load_state", lambda s, x: given.append(x) or load(s, x)):
        nt.load_weights(other := new_model(), "2/checkpoints/mine.safetensors", strict=True)
        build(new_model(), max_epochs=3).train()
    assert all(isinstance(each["twice.weight"], Shard) for each in given[:2])
    return weights(model), weights(other)


@on_two
def test_the_file_is_whole_and_a_rank_loads_only_its_part(ranks):
    (trained, loaded), _ = ranks.run(save_and_load)
    assert_same_bits(loaded, trained)
    plain = load_file("2/checkpoints/mine.safetensors")
    np.testing.assert_array_equal(plain["model/last.weight"], trained["last.weight"])
    assert plain["optimizer/parameters/gate.weight/exp_avg"].shape == (1, 7)
    nt.load_weights(model := new_model(), "2/checkpoints/mine.safetensors", strict=True)
    assert_same_bits(weights(model), trained)


def keep_the_best(kit):
    model, scores = new_model(), iter([2, 1, 3])
    trainer = build(model, max_epochs=3)
    best = nt.BestCheckpointHook("score", "min", restore=True)
    trainer.register_hooks([nt.EMAHook(0.5), nt.EvalHook(1, lambda: {"score": next(scores)}), best])
    trainer.train()
    return weights(model)


@on_two
def test_the_best_weights_are_restored(ranks):
    assert_close(ranks.run(keep_the_best)[1], keep_the_best(None), 1e-6)


def evaluate(kit, count):
    import torchmetrics

    model, loader = new_model(), loader_of(count)
    loader = nt.data.Loader(loader.dataset, 3 if count > 2 else 1)
    accuracy = torchmetrics.Accuracy("multiclass", num_classes=3, ignore_index=-100)
    scores = nt.evaluate(model, loader, {"loss": "cross_entropy", "accuracy": accuracy})
    one = nt.data.Loader(nt.data.ArrayDataset(np.ones((1, 4))), 2)  # Rank 1 has no batch at all.
    return {name: np.array(each) for name, each in scores.items()} | {"one": nt.predict(model, one)}


@on_two
@pytest.mark.parametrize("count", [7, 13])
def test_evaluation_on_shares_of_unequal_length(ranks, count):
    assert_close(ranks.run(evaluate, count)[1], evaluate(None, count), 1e-6)


def fail(kit, how):
    def plant(trainer):
        if nt.get_rank() and trainer.cur_iter == 3:
            raise KeyError("planted")

    def loss(outputs, labels):
        plant(trainer) if how == "loss" else None
        return outputs.square().mean()

    trainer = build(new_model(), loader_of(bad=21 if how == "nan" else None), loss_fn=loss)
    trainer.register_hook(hook(before_iter=plant) if how == "hook" else hook())
    trainer.train()


@on_two
@pytest.mark.parametrize("how", ["hook", "loss", "nan"])
def test_a_failure_is_told_to_all_and_the_last_update_saved(ranks, how):
    words = "At iteration 3, total_loss is nan on rank" if how == "nan" else "'planted'"
    assert all(words in each.message for each in ranks.outcomes(fail, how))
    assert checkpoint_names("2") == ["iter_2.safetensors"]
    saved = nt.read_checkpoint("2").weights
    shutil.rmtree("2")
    model = new_model()
    build(model, loss_fn=lambda y, _: y.square().mean(), max_epochs=0, max_iters=3).train()
    assert_close(saved, weights(model), 1e-6)


def misuse(kit, how):
    import torch

    model = new_model()
    if how == "export":
        nt.export_weights(model, "model.pth")
    elif how == "frozen":
        build(model, checkpoint_frozen=False)
    elif how == "one rank":
        evaluation = nt.EvalHook(1, lambda: nt.evaluate(model, loader_of(), "accuracy"))
        (trainer := build(model)).register_hooks([None if nt.get_rank() else evaluation])
        trainer.train()
    elif how == "optimizer first":
        optimizer = torch.optim.SGD((model := new_model(None)).parameters(), 0.1)
        nt.Trainer(shard(model, "partly"), optimizer, None, loader_of(), max_epochs=1)
    elif how == "meta":
        nt.load_weights(shard(new_model(None).to("meta"), "whole"), weights(model))
    elif how == "manual":

        class Manual(nt.Trainer):
            def train_one_iter(self):
                self.model(self.next_batch()[0]).mean().backward()
                self.optimizer.step()

        build(model, kind=Manual).train()
    elif how == "other heads":
        model.gate.forward = lambda x: x[:, :1]
        model.tied.forward = lambda x: x + (model.twice if nt.get_rank() else model.tied).bias
        model.twice.forward = torch.nn.Identity().forward
        build(model).train()


@on_two
@pytest.mark.parametrize(
    ("how", "words"),
    [
        ("export", "No rank holds the whole"),
        ("frozen", "leave checkpoint_frozen=False out"),
        ("one rank", "a forward pass of the sharded model, which needs every rank"),
        ("optimizer first", "Build it after fully_shard"),
        ("meta", "to_empty"),
        ("manual", "FSDP has averaged their gradients as equals"),
        ("other heads", "have reached different parameters"),
    ],
)
def test_what_cannot_work_is_refused(ranks, how, words):
    assert [words in each.message for each in ranks.outcomes(misuse, how)] == [True] * 2


KILLED = """
import os, runpy, signal, sys
import numpy as np
import neutral_train as nt
from neutral_train.checkpoint.gathering import Gathering
from support import hook

own = runpy.run_path(sys.argv[1])
work_dir, where = sys.argv[2:]
model, ask, asked = own["new_model"]("whole", 0.3), Gathering._ask, []

def kill_in_a_save(self, key):
    asked.append(key)
    if where == "save" and trainer.cur_iter == 11 and len(asked) % 20 == 0:
        os.kill(os.getpid(), signal.SIGKILL)
    return ask(self, key)

def kill_in_a_step(trainer):
    if (where, trainer.cur_iter, nt.get_rank()) == ("step", 7, 1):
        os.kill(os.getpid(), signal.SIGKILL)

Gathering._ask = kill_in_a_save
options = {"max_epochs": 0, "max_iters": 16, "checkpoint_period": 4, "accumulate": 2, "seed": 0}
trainer = own["build"](model, work_dir=work_dir, **options)
trainer.register_hooks([nt.EMAHook(0.5), hook(after_backward=kill_in_a_step)])
trainer.train()
"""


@pytest.mark.slow
@pytest.mark.needs("torch")
def test_a_killed_job_ends_on_the_same_bits():
    Path("job.py").write_text(KILLED)
    for work_dir, where, newest in [
        ("run", "step", 3),
        ("run", "save", 7),
        ("run", "", 15),
        ("whole", "", 15),
    ]:
        status, output = launch([*torchrun(), "job.py", __file__, work_dir, where])
        assert bool(status) == bool(where), output
        assert nt.read_checkpoint(work_dir).num_iters_completed == newest + 1
    killed, whole = (
        load_file(f"{each}/checkpoints/iter_15.safetensors") for each in ("run", "whole")
    )
    assert len(whole) > 50
    assert_same_bits(killed, whole)


def continue_sharded_on_one_rank(kit):
    nt.init_distributed()
    model, ema = new_model("one"), nt.EMAHook(0.5)
    (trainer := build(model, work_dir="run", seed=0, **CLIPPED)).register_hook(ema)
    trainer.train()
    assert trainer.start_iter == 4 and hasattr(model.last.weight, "full_tensor")
    return weights(model)


@pytest.mark.slow
@on_two
def test_a_run_goes_on_sharded_on_one_rank(ranks, pool_of):
    ranks.run(train_until, 3)
    [found] = Ranks(pool_of("torchrun", 1), "torch").run(continue_sharded_on_one_rank)
    whole = train_until(None, None, work_dir="whole")[1]
    assert_close(nt.read_checkpoint("run").weights, found, 0)
    assert_close(found, {name: whole[name] for name in found}, 1e-6)
