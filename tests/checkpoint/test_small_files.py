"""bfloat16 stays as it is, and a tied weight is stored once."""

import json
import tracemalloc
from pathlib import Path

import numpy as np
import pytest
from ml_dtypes import bfloat16
from safetensors import safe_open
from safetensors.numpy import load_file

import neutral_train as nt
from neutral_train.backend.registry import wrap_model
from support import assert_same_bits, stop_after

LAST = "work_dir/checkpoints/epoch_1.safetensors"


def tied_mlp(kit):
    tied = kit.linear(4, 4)
    return kit.sequential(tied, kit.tanh(), tied, kit.linear(4, 2, seed=2))


def narrowed(kit, model):
    if kit.name == "torch":
        return model.bfloat16()
    model.cast(np.dtype([("bfloat16", np.uint16)]))
    return model


def bits(kit, model):
    if kit.name == "torch":
        import torch

        return {n: a.view(torch.uint16).numpy() for n, a in model.state_dict().items()}
    return {name: values.view(np.uint16) for name, values in kit.weights(model).items()}


def test_a_tied_weight_and_its_average_are_stored_once_and_resume_exactly(kit, trainer_for):
    def run(work_dir, stop):
        trainer, ema = trainer_for(tied_mlp(kit), work_dir=work_dir), nt.EMAHook(0.5)
        during = nt.EvalHook(1, lambda: trainer.save_checkpoint("in_evaluation"))
        trainer.register_hooks([ema, during, stop_after(stop)])
        trainer.train()
        with ema.averaged():
            averages = kit.weights(trainer.model)
        return kit.weights(trainer.model), averages

    run("work_dir", 3)
    (weights, averages), whole = run("work_dir", None), run("whole", None)
    assert_same_bits(weights, whole[0])
    assert_same_bits(averages, whole[1])
    for file in (LAST, "work_dir/checkpoints/in_evaluation"):
        assert [key for key in load_file(file) if key.endswith("2.weight")] == []
        saved = nt.read_checkpoint(file)
        assert_same_bits(saved.weights, weights)
        assert_same_bits(saved.hooks["EMAHook"]["averages"], averages)


@pytest.mark.parametrize("how", ["checkpoint", "export"])
def test_bfloat16_weights_take_their_own_bytes_and_load_anywhere(kit, trainer_for, how):
    model, file = narrowed(kit, kit.linear(512, 512)), Path("file.safetensors").resolve()
    if how == "export":
        nt.export_weights(model, file)
    else:
        trainer_for(model).save_checkpoint(file)
    assert file.stat().st_size < 1.05 * 2 * 513 * 512
    narrow, wide = narrowed(kit, kit.linear(512, 512, seed=7)), kit.linear(512, 512, seed=7)
    for each in (narrow, wide):
        nt.load_weights(each, file, strict=True)
    assert_same_bits(bits(kit, narrow), bits(kit, model))
    widened = {n: (a.astype("u4") << 16).view("f4") for n, a in bits(kit, model).items()}
    assert_same_bits(kit.weights(wide), widened)


@pytest.mark.needs("torch")
def test_a_bfloat16_run_resumes_to_the_bit_in_its_own_types():
    import torch

    class Snapshot(nt.HookBase):
        def after_iter(self):
            self.last = self.trainer.model[0].weight.detach().t().clone()

        def state_dict(self):
            return {"last": getattr(self, "last", None)}

        def load_state_dict(self, state):
            self.loaded = state["last"]

    def run(work_dir, stop):
        torch.manual_seed(0)
        model = torch.nn.Sequential(torch.nn.Linear(4, 2)).bfloat16()
        batches = [(torch.randn(8, 4).bfloat16(), torch.randn(8, 2).bfloat16())] * 3
        options = {"max_epochs": 2, "loss_fn": "mse", "work_dir": work_dir}
        trainer = nt.Trainer(model, torch.optim.AdamW(model.parameters()), None, batches, **options)
        trainer.register_hooks([snapshot := Snapshot(), nt.EMAHook(0.5), stop_after(stop)])
        trainer.train()
        return snapshot

    stopped, resumed = run("work_dir", 3), run("work_dir", None)
    run("whole", None)
    assert resumed.loaded.dtype is torch.bfloat16 and torch.equal(resumed.loaded, stopped.last)
    saved = load_file(LAST)
    assert_same_bits(saved, load_file(LAST.replace("work_dir", "whole")))
    for key in ("model/0.weight", "optimizer/parameters/0.weight/exp_avg", "hooks/Snapshot/last"):
        assert saved[key].dtype == bfloat16


@pytest.mark.needs("torch", "mxnet")
def test_a_bfloat16_run_goes_on_in_a_float32_twin():
    from support import kit_for

    source, twin = kit_for("torch"), kit_for("mxnet")
    first, second = (
        nt.Trainer(model, nt.optim.Adam(), None, source.batches(), max_epochs=n, loss_fn="mse")
        for n, model in ((1, source.mlp().bfloat16()), (2, twin.mlp()))
    )
    first.train()
    second.load_checkpoint("work_dir")
    assert_same_bits(twin.weights(second.model), source.weights(first.model.float()))
    second.train()
    assert {each.dtype.name for k, each in load_file(LAST).items() if "exp_avg" in k} == {"float32"}


@pytest.mark.needs("torch")
def test_only_the_same_elements_of_one_memory_count_as_tied():
    import torch

    model, whole = torch.nn.Module(), torch.arange(4.0).reshape(2, 2)
    views = {"a": whole, "same": whole.detach(), "t": whole.t(), "row": whole[0], "b": whole[1]}
    for name, view in (views | {"ints": whole.view(torch.int32)}).items():
        model.register_buffer(name, view)
    nt.export_weights(model, "views.safetensors")
    expected = {name: each.numpy() for name, each in model.state_dict().items() if name != "same"}
    assert_same_bits(load_file("views.safetensors"), expected)


def test_an_export_holds_a_tied_weight_once_and_fills_an_untied_model(kit):
    model = tied_mlp(kit)
    nt.export_weights(model, "tied.safetensors")
    with safe_open("tied.safetensors", "numpy") as file:
        assert sorted(file.keys()) == ["0.bias", "0.weight", "3.bias", "3.weight"]
        assert json.loads(file.metadata()["tied_weights"])["2.weight"] == "0.weight"
    untied = kit.sequential(kit.linear(4, 4, seed=8), kit.tanh(), kit.linear(4, 4, seed=9))
    nt.load_weights(untied, "tied.safetensors")
    assert_same_bits(kit.weights(untied[2]), kit.weights(model[0]))


@pytest.mark.needs("torch")
def test_a_pth_export_keeps_ties(kit):
    import torch

    nt.export_weights(tied_mlp(kit), "tied.pth")
    saved = torch.load("tied.pth")
    assert saved["0.weight"].data_ptr() == saved["2.weight"].data_ptr()


@pytest.mark.needs("torch")
def test_transformers_and_safetensors_load_an_export():
    import torch
    from safetensors.torch import load_model
    from transformers import GPT2Config, GPT2LMHeadModel

    config = GPT2Config(vocab_size=64, n_positions=8, n_embd=8, n_layer=1, n_head=2)
    model, fresh = (GPT2LMHeadModel(config).bfloat16() for _ in range(2))
    config.save_pretrained("export")
    nt.export_weights(model, "export/model.safetensors")
    assert "lm_head.weight" not in load_file("export/model.safetensors")
    load_model(fresh, "export/model.safetensors", strict=True)
    for loaded in (fresh, GPT2LMHeadModel.from_pretrained("export", dtype="auto")):
        torch.testing.assert_close(loaded.state_dict(), model.state_dict(), rtol=0, atol=0)
        assert loaded.lm_head.weight is loaded.transformer.wte.weight


def test_saving_copies_no_weight_and_loading_holds_the_file_once(kit, trainer_for):
    model = narrowed(kit, kit.sequential(*(kit.linear(512, 512) for _ in range(8))))
    trainer, size = trainer_for(model), 8 * 2 * 512 * 512
    trainer.save_checkpoint("file")  # Imports and the record are not counted.
    tracemalloc.start()
    try:
        trainer.save_checkpoint("file")
        assert tracemalloc.get_traced_memory()[1] < 0.25 * size
        trainer.load_checkpoint("work_dir/checkpoints/file")
        assert tracemalloc.get_traced_memory()[1] < 1.5 * size
    finally:
        tracemalloc.stop()


def test_a_model_can_load_its_own_weights_in_other_places(kit):
    model = kit.sequential(kit.linear(2, 2, bias=False), kit.linear(2, 2, seed=3, bias=False))
    before, own = kit.weights(model), wrap_model(model).state()
    nt.load_weights(model, {"0.weight": own["1.weight"], "1.weight": own["0.weight"]})
    assert_same_bits(kit.weights(model), dict(zip(before, reversed(before.values()), strict=True)))
