import json
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

import neutral_train as nt
from neutral_train.errors import CheckpointError, UsageError
from neutral_train.storage import checkpoint_file
from support import assert_close, assert_same_bits, differ, kit_for
from support.warm import run_warm


def classifier(kit, classes=2):
    backbone = kit.sequential(kit.linear(4, 3), kit.batch_norm(3))
    layers = {"backbone": backbone, "head": kit.linear(3, classes)}
    return kit.module(lambda self, x: self.head(self.backbone(x)), **layers)


def other_weights(kit, **options):
    generator = np.random.RandomState(0)
    shapes = {name: a.shape for name, a in kit.weights(classifier(kit, **options)).items()}
    return {name: generator.rand(*shape).astype("float32") for name, shape in shapes.items()}


def with_prefix(prefix, weights):
    return {prefix + name: values for name, values in weights.items()}


@pytest.mark.parametrize("prefix", ["", "module.", "_orig_mod.module."])
def test_a_wrappers_prefix_is_dropped(kit, warnings_logged, prefix):
    model, weights = classifier(kit), other_weights(kit)
    save_file(with_prefix(prefix, weights), "weights.bin")  # The content decides, not the name.
    report = nt.load_weights(model, "weights.bin", strict=True)
    assert_same_bits(kit.weights(model), weights)
    assert (len(report.loaded), report.missing, report.unused, report.mismatched) == (8, [], [], [])
    assert (str(report), warnings_logged()) == ("8 arrays loaded", [])


def test_a_resized_head_is_reported_by_name(kit, warnings_logged):
    model, weights = classifier(kit), other_weights(kit, classes=5) | {"extra": np.ones(1)}
    del weights["backbone.0.bias"]
    before = kit.weights(model)
    with pytest.raises(CheckpointError, match=r"head\.weight \(\(5, 3\) saved, \(2, 3\) here\)"):
        nt.load_weights(model, weights, strict=True)
    assert_same_bits(kit.weights(model), before)
    report = nt.load_weights(model, weights)
    assert (report.mismatched, report.unused) == (["head.weight", "head.bias"], ["extra"])
    assert (report.missing, len(report.loaded)) == (["backbone.0.bias"], 5)
    kept = ["head.weight", "head.bias", "backbone.0.bias"]
    assert_same_bits(
        kit.weights(model), {n: before[n] if n in kept else weights[n] for n in before}
    )
    assert ["5 arrays were loaded" in text for text in warnings_logged()] == [True]


def test_a_mistyped_prefix_is_an_error_that_suggests_the_right_one(kit):
    model, weights = classifier(kit), other_weights(kit)
    backbone = {n.replace("backbone", "encoder"): w for n, w in weights.items() if "head" not in n}
    with pytest.raises(CheckpointError, match=r"Did you mean rename=\{'encoder\.': 'backbone\.'\}"):
        nt.load_weights(model, backbone)
    with pytest.raises(CheckpointError, match=r"Did you mean rename=\{'modul\.': ''\}"):
        nt.load_weights(model, with_prefix("modul.", weights))
    with pytest.raises(UsageError, match=r"'encodr\.'.*Did you mean 'encoder\.'"):
        nt.load_weights(model, backbone, rename={"encodr.": "backbone."})
    assert len(nt.load_weights(model, backbone, rename={"encoder.": "backbone."}).loaded) == 6


def test_renaming_by_function_and_leaving_out(kit):
    model, weights = classifier(kit), other_weights(kit)
    report = nt.load_weights(model.backbone, weights, rename={"backbone": "", "head": None})
    assert (len(report.loaded), report.unused) == (6, [])
    upper = {name.upper(): values for name, values in weights.items()}
    nt.load_weights(model, upper, rename=str.lower, strict=True)
    assert_same_bits(kit.weights(model), weights)
    with pytest.raises(UsageError, match="into the same name"):
        nt.load_weights(model, weights, rename=lambda name: "head.bias")


def test_tied_and_deferred_layers(kit):
    shared = kit.linear(4, 4)
    model = kit.module(None, first=shared, second=shared, late=kit.deferred_linear(2))
    weights = {"first.weight": np.eye(4), "first.bias": np.ones(4)}
    weights |= {"late.weight": np.ones((2, 7)), "late.bias": np.ones(2)}
    assert len(nt.load_weights(model, weights, strict=True).loaded) == 6
    assert kit.numpy(model.late(kit.array(np.ones((1, 7), "float32")))).tolist() == [[8, 8]]


def test_our_checkpoints_give_the_trained_or_the_averaged_weights(kit, trainer_for):
    trainer, ema, model = trainer_for(kit.mlp(norm=True)), nt.EMAHook(0.5), kit.mlp(norm=True)
    trainer.register_hook(ema)
    trainer.train()
    nt.load_weights(model, "work_dir/checkpoints/epoch_1.safetensors", strict=True)
    assert_same_bits(kit.weights(model), kit.weights(trainer.model))
    nt.load_weights(model, "work_dir/checkpoints/epoch_1.safetensors", averaged=True)
    with ema.averaged():
        nt.export_weights(trainer.model, "averaged.safetensors")
        assert_same_bits(kit.weights(model), kit.weights(trainer.model))
    assert differ(kit.weights(model), kit.weights(trainer.model))
    assert_same_bits(
        {"w": load_file("averaged.safetensors")["0.weight"]}, {"w": kit.weights(model)["0.weight"]}
    )
    with pytest.raises(CheckpointError, match="no averaged weights"):
        nt.load_weights(model, "averaged.safetensors", averaged=True)


@pytest.mark.needs("torch", "mxnet")
def test_exports_load_with_each_frameworks_own_calls(kit):
    in_torch, in_gluon = (classifier(kit_for(name)) for name in ("torch", "mxnet"))
    import torch

    model, weights = classifier(kit), other_weights(kit)
    nt.load_weights(model, weights)
    for name in ("out/model.pth", "out/model.params"):
        nt.export_weights(model, name)
    in_torch.load_state_dict(torch.load("out/model.pth", weights_only=True))
    in_gluon.load_parameters("out/model.params")
    assert_same_bits(kit_for("torch").weights(in_torch), weights)
    assert_same_bits(kit_for("mxnet").weights(in_gluon), weights)
    x = kit.data()[0]
    outputs = in_torch.eval()(torch.tensor(x)).detach().numpy(), in_gluon(kit_for("mxnet").array(x))
    assert_close({"output": outputs[0]}, {"output": outputs[1].asnumpy()}, 1e-5)
    for name in ("out/model.pth", "out/model.params"):
        fresh = classifier(kit)
        nt.load_weights(fresh, name, strict=True)
        assert_same_bits(kit.weights(fresh), weights)
    with pytest.raises(UsageError, match="must end in one of"):
        nt.export_weights(model, "model.onnx")


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (None, "no weights file at"),
        (b"", "is no safetensors, PyTorch or MXNet"),
        (b"<!DOCTYPE html>", "starts with b'<!DOCTYPE"),
        (b"version https://git-lfs.github.com/spec/v1", "git lfs pull"),
        (b"PK\x03\x04", "cut short or damaged"),
        (b"\x80\x02K\x01.", "not one from torch.save"),
        (b"\xff\0\0\0\0\0\0\0{}", "cut short or damaged"),
    ],
)
def test_a_file_that_holds_no_weights(kit, content, message):
    if content is not None:
        Path("file").write_bytes(content)
    with pytest.raises(CheckpointError, match=message):
        nt.load_weights(kit.mlp(), "file")


def test_the_hub_through_its_real_client_and_a_local_cache(kit):
    weights = kit.weights(kit.linear(4, 2, seed=9))
    for repo in ("whole", "sharded"):
        root = Path(f"cache/models--someone--{repo}")
        snapshot = root / "snapshots" / ("a" * 40)
        snapshot.mkdir(parents=True)
        (root / "refs").mkdir()
        (root / "refs/main").write_text("a" * 40)
        shards = {name: f"{name}.safetensors" for name in weights}
        if repo == "whole":
            save_file(weights, snapshot / "model.safetensors")
            continue
        for folder, factor in ((snapshot, 1), (snapshot / "part", 2)):
            folder.mkdir(exist_ok=True)
            (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": shards}))
            for name, shard in shards.items():
                save_file({name: factor * weights[name]}, folder / shard)
    script = """
        import sys, neutral_train as nt, support
        kit = support.kit_for(sys.argv[1])
        files = ("sharded@main/bias.safetensors", "sharded/part/model.safetensors.index.json")
        for source in ("whole", "sharded", *files, "absent"):
            model = kit.linear(4, 2)
            try:
                report = nt.load_weights(model, f"hf:someone/{source}")
                print(report.loaded, kit.weights(model)["bias"])
            except nt.errors.CheckpointError as error:
                print(str(error)[:30])
    """
    output = run_warm(script, kit.name, HF_HUB_CACHE="cache", HF_HUB_OFFLINE="1")[0].splitlines()
    both, bias = f"['weight', 'bias'] {weights['bias']}", f"['bias'] {weights['bias']}"
    doubled = f"['weight', 'bias'] {2 * weights['bias']}"
    assert output == [both, both, bias, doubled, "Cannot fetch model.safetensors"]


@pytest.mark.parametrize("is_deferred", [False, True])
def test_two_values_for_one_tied_weight_are_refused(kit, is_deferred):
    shared = kit.deferred_linear(1) if is_deferred else kit.linear(1, 1)
    model = kit.module(None, first=shared, second=shared)
    weights = {"module.second.weight": np.zeros((1, 1)), "module.first.weight": np.ones((1, 1))}
    weights["module.first.bias"] = np.ones(1)
    with pytest.raises(CheckpointError, match=r"ties first\.weight to second\.weight") as refusal:
        nt.load_weights(model, weights)
    assert "rename={'module.second.weight': None}" in str(refusal.value)
    nt.load_weights(model, weights, rename={"module.second.weight": None})
    assert kit.weights(shared)["weight"].item() == 1


@pytest.mark.parametrize(
    ("saved_as", "is_best", "is_averaged"),
    [
        ("best.safetensors", None, True),
        ("best_loss.safetensors", None, True),
        ("bestiary.safetensors", None, False),
        ("epoch_1.safetensors", None, False),
        ("winner.safetensors", True, True),
        ("best.safetensors", False, False),
    ],
)
def test_only_a_best_checkpoint_gives_its_averages_unasked(kit, saved_as, is_best, is_averaged):
    model = kit.linear(1, 1, bias=False)
    state = {"model": {"weight": np.ones((1, 1))}} | (
        {} if is_best is None else {"is_best": is_best}
    )

    def loaded(hooks, **options):
        checkpoint_file.write(
            Path("copy"),
            state | {"hooks": hooks},
            checkpoint_file.Header(0, saved_as, False, False),
        )
        nt.load_weights(model, "copy", **options)
        return kit.weights(model)["weight"].item()

    hooks = {"EMAHook": {"averages": {"weight": np.full((1, 1), 2.0)}}}
    assert loaded(hooks) == (2 if is_averaged else 1)
    assert (loaded(hooks, averaged=False), loaded(hooks, averaged=True), loaded({})) == (1, 2, 1)


def test_the_best_checkpoint_gives_what_the_evaluation_saw(kit, trainer_for):
    trainer, seen, model = trainer_for(), [], kit.mlp()

    def score():
        seen.append(kit.weights(trainer.model))
        return {"score": len(seen)}

    trainer.register_hooks(
        [nt.EMAHook(0.9), nt.EvalHook(1, score), nt.BestCheckpointHook("score", "max")]
    )
    trainer.train()
    nt.load_weights(model, "work_dir/checkpoints/best.safetensors")
    assert_same_bits(kit.weights(model), seen[-1])
    assert differ(seen[-1], kit.weights(trainer.model))
