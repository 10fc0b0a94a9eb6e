"""Run with `pytest -m cuda` on a machine with a GPU."""

import numpy as np
import pytest

import neutral_train as nt
from neutral_train.cli import main
from neutral_train.testing.conformance import SPECS
from support import ROOT, assert_close, assert_same_bits, jsonl_points, stop_after

pytestmark = pytest.mark.cuda


@pytest.fixture(autouse=True)
def needs_a_gpu(kit):
    if not kit.num_gpus():
        pytest.skip(f"{kit.name} sees no GPU")


@pytest.mark.parametrize("spec", SPECS, ids=lambda spec: type(spec).__name__)
def test_a_gpu_trains_like_the_cpu(kit, trainer_for, spec):
    options = {"clip_grad_norm": 0.5, "accumulate": 2}
    on_gpu, on_cpu = (
        trainer_for(kit.mlp(dtype="float64"), spec, device=device, work_dir=device[:3], **options)
        for device in ("gpu:0", "cpu")
    )
    on_gpu.train()
    on_cpu.train()
    assert nt.get_device(on_gpu.model) != nt.get_device(on_cpu.model)
    assert_close(kit.weights(on_gpu.model), kit.weights(on_cpu.model), 1e-5)


@pytest.mark.parametrize("low_type", ["float16", None])
def test_mixed_precision_rounds_and_learns(kit, trainer_for, low_type):
    outputs = []

    def loss_fn(output, target):
        outputs.append(kit.numpy(output))
        return ((output - target) ** 2).mean()

    options = {"enable_amp": True, "amp_dtype": low_type, "loss_fn": loss_fn, "max_epochs": 20}
    trainer = trainer_for(kit.mlp(norm=True), device="cuda:0", **options)
    trainer.train()
    assert not (outputs[0].view("uint32") & 0x1FFF).any()  # At most ten bits of mantissa.
    assert (
        trainer.metric_storage["total_loss"].avg < trainer.metric_storage["total_loss"].global_avg
    )


def test_a_bad_batch_leaves_the_statistics(kit, trainer_for):
    x, y = kit.batches()[0]
    trainer = trainer_for(kit.mlp(norm=True), loader=[(x * np.nan, y)], device="auto")
    with pytest.raises(FloatingPointError):
        trainer.train()
    assert_same_bits(kit.weights(trainer.model), kit.weights(kit.mlp(norm=True)))


def test_a_resume_with_dropout_is_exact_and_the_file_loads_on_the_cpu(kit, trainer_for):
    def build(**options):
        trainer = trainer_for(kit.mlp(dropout=0.5), nt.optim.Adam(), seed=0, **options)
        trainer.register_hook(nt.EMAHook(0.9))
        return trainer

    whole, first, second = (build(device="auto", work_dir=name) for name in ("a", "b", "b"))
    first.register_hook(stop_after(3))
    for trainer in (whole, first, second):
        trainer.train()
    on_cpu = build(work_dir="b")
    on_cpu.load_checkpoint(auto_resume=True)
    assert_same_bits(kit.weights(second.model), kit.weights(whole.model))
    assert_same_bits(kit.weights(on_cpu.model), kit.weights(whole.model))


@pytest.mark.parametrize("name", ["resnet18_v1b", "resnet18_v1b_dcnv2"])
@pytest.mark.parametrize("low_type", [None, "float16"])
def test_centernet_learns_shapes(kit, name, low_type):
    settings = [f"model.name={name}", "model.backbone=null", "data.size=[96,128]", "data.count=128"]
    settings += ["trainer.max_epochs=24", "trainer.warmup_t=20", "trainer.eval_period=0"]
    settings += ["trainer.checkpoint_period=0", f"backend={kit.name}", "work_dir=run"]
    if low_type:
        settings += ["trainer.enable_amp=true", f"trainer.amp_dtype={low_type}"]
    assert main(["train", str(ROOT / "examples/centernet.yaml"), *settings]) == 0
    assert jsonl_points("run")["mAP"][-1][1] > 0.6


on_torch = pytest.mark.parametrize(
    "kit", [pytest.param("torch", marks=pytest.mark.needs("torch"))], indirect=True
)


@on_torch
@pytest.mark.parametrize(
    "options", [{}, {"accumulate": 2, "clip_grad_norm": 1, "enable_amp": True}], ids=str
)
def test_a_steady_step_never_waits_for_the_gpu(kit, trainer_for, options):
    import torch

    def forbid_waits(*_):
        torch.cuda.set_sync_debug_mode("error" if 4 <= trainer.cur_iter < 16 else "default")

    model, batches = kit.mlp(norm=True, dropout=0.1), kit.batches(20)
    options = {"device": "cuda", "max_epochs": 1, "loader": batches} | options
    trainer = trainer_for(model, nt.optim.AdamW(), **options)
    model.register_forward_pre_hook(forbid_waits)
    try:
        trainer.train()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert trainer.metric_storage.num_recorded("total_loss") == 20


def test_a_bad_update_that_is_read_late_is_named_and_undone(kit, trainer_for):
    batches, options = kit.batches(9), {"device": "gpu:0", "max_epochs": 1, "work_dir": None}
    (
        good := trainer_for(kit.mlp(norm=True), nt.optim.Adam(), loader=batches[:5], **options)
    ).train()
    batches[5][0][0, 0] = np.nan
    trainer = trainer_for(kit.mlp(norm=True), nt.optim.Adam(), loader=batches, **options)
    with pytest.raises(FloatingPointError, match=r"(?s)At iteration 5,.*batch\[0\] has 1 NaN"):
        trainer.train()
    assert_close(kit.weights(trainer.model), kit.weights(good.model), 1e-6)
