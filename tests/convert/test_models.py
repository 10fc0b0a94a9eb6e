"""Whole models: the module, the folder, and training after the conversion."""

import ast
import copy
import json
import runpy
import sys
from pathlib import Path

import numpy as np
import pytest

import neutral_train as nt
from neutral_train.cli import main
from neutral_train.errors import CheckpointError, ConversionError
from neutral_train_convert import operator
from neutral_train_torch import from_mxnet
from support import assert_close, hook, kit_for, python_command, run, stop_after

pytestmark = [pytest.mark.needs("torch", "mxnet"), pytest.mark.filterwarnings("ignore:Parameter")]

SOURCE = """
import mxnet as mx
from mxnet.gluon import nn


class Residual(nn.HybridBlock):
    def __init__(self, channels):
        super().__init__()
        self.conv, self.norm = nn.Conv2D(channels, 3, padding=1, use_bias=False), nn.BatchNorm()

    def hybrid_forward(self, F, x):
        return F.relu(x + self.norm(self.conv(x)))


class Net(nn.HybridBlock):
    def __init__(self):
        super().__init__()
        self.body = nn.HybridSequential()
        self.body.add(nn.BatchNorm(scale=False), nn.Conv2D(4, 3), Residual(4))
        self.body.add(nn.Conv2D(6, 1), nn.BatchNorm(use_global_stats=True), Residual(6))
        self.twice, self.head = nn.Dense(6, in_units=6), nn.Dense(3)
        self.shift = self.params.get_constant("shift", [[0.5, -1, 2]])

    def hybrid_forward(self, F, x, shift):
        features = self.twice(F.tanh(self.twice(self.body(x).mean(axis=(2, 3)))))
        logits = F.broadcast_add(self.head(features), shift)
        return logits if mx.autograd.is_training() else (logits.argmax(1), [logits.softmax()])


def build():
    mx.random.seed(0)
    net = Net()
    net.initialize(mx.init.Xavier())
    net.body[1].weight.grad_req = "null"
    net(mx.nd.ones((1, 3, 8, 8)))
    return net
"""
IMAGES = np.random.RandomState(0).randn(24, 3, 9, 8).astype("float32")


@pytest.fixture
def net(mx, monkeypatch):
    Path("old.py").write_text(SOURCE)
    monkeypatch.setattr(sys, "path", list(sys.path))
    yield runpy.run_path("old.py")["build"]()
    sys.modules.pop("old", None)


def export(mx, net, *inputs):
    net.hybridize()
    net(*map(mx.nd.array, inputs))
    net.export("m")
    return "m-symbol.json", "m-0000.params"


def converted(*words, folder="converted"):
    from safetensors.torch import load_file

    assert main(["convert", *words, "-o", folder]) == 0
    model = runpy.run_path(f"{folder}/model.py")["Model"]()
    model.load_state_dict(load_file(f"{folder}/weights.safetensors"))
    return model


def run_its_test(folder="converted"):
    test = runpy.run_path(f"{folder}/test_model.py")
    assert len(test["CASES"]) == 3
    for case in test["CASES"]:
        test["test_the_model_computes_what_it_did_when_it_was_verified"](case)


def test_an_export_becomes_a_trainable_module(mx, net, caplog):
    import torch

    net.head.bias.lr_mult = 0
    net.head.bias._var = None  # Gluon keeps the symbol that it made first.
    caplog.set_level("INFO")
    model = from_mxnet(*export(mx, net, IMAGES))
    assert "Verified against MXNet in float64" in caplog.text
    kinds = [type(layer) for layer in model.modules()]
    assert [kinds.count(getattr(torch.nn, n)) for n in ("Conv2d", "BatchNorm2d", "Linear")] == [
        4,
        3,
        2,
    ]
    for images in (IMAGES[:1], np.tile(IMAGES[:5], (1, 1, 2, 3))):
        np.testing.assert_allclose(
            nt.predict(model, images)[1], nt.predict(net, images)[1][0], atol=1e-5
        )
    before = copy.deepcopy(model).state_dict()
    options = {"max_iters": 2, "loss_fn": lambda outputs: outputs[1][:, 0]}
    nt.Trainer(model, nt.optim.SGD(0.1), None, [(IMAGES,)], **options).train()
    still = [n for n, t in model.state_dict().items() if torch.equal(t, before[n]) and t.ndim]
    # The constant, the input norm's scale, the frozen statistics and the bias with no rate.
    ends = sorted(name.rpartition(".")[2] for name in still if "shift" not in name)
    assert (len(still), ends) == (5, ["bias", "running_mean", "running_var", "weight"])


def test_a_live_block_keeps_both_branches_and_what_is_frozen(net, capsys):
    model = converted("old.py:build", "2x3x8x8")
    assert "gradients within" in capsys.readouterr().out
    code = Path("converted/model.py").read_text()
    assert "if self.training:" in code and code.count("Residual(") == 3
    labels, (chances,) = nt.predict(model, IMAGES)
    np.testing.assert_array_equal(labels, nt.predict(net, IMAGES)[0])
    assert chances.shape == (24, 3)
    frozen = [name for name, p in model.named_parameters() if not p.requires_grad]
    assert frozen == ["body.0.weight", "body.1.weight"]
    report = nt.parity.compare(net, model, IMAGES[:4], weight_map="converted/weight_map.yaml")
    assert report.ok, report


def test_the_folder_passes_ruff_and_its_test_without_mxnet_or_this_library(net):
    converted("old.py:build")
    modules = ast.walk(ast.parse(Path("converted/model.py").read_text()))
    imports = [each for each in modules if isinstance(each, (ast.Import, ast.ImportFrom))]
    assert {ast.unparse(each).split()[1].partition(".")[0] for each in imports} == {"torch"}
    ruff = [sys.executable, "-m", "ruff"]
    run([*ruff, "check", "--isolated", "--extend-select=E,F,I,B,UP", "converted"])
    run([*ruff, "format", "--isolated", "--diff", "converted"])
    code = """
        import sys, pytest
        sys.modules.update(dict.fromkeys(["mxnet", "neutral_train", "neutral_train_torch"]))
        sys.exit(pytest.main(["-q", "converted"]))
    """
    assert "3 passed" in run(python_command(code), PYTEST_DISABLE_PLUGIN_AUTOLOAD="1").stdout


def test_the_generated_test_fails_on_each_kind_of_edit(net):
    converted("old.py:build")
    run_its_test()
    code = Path("converted/model.py").read_text()
    for old, new in [
        ("F.relu(", "F.elu("),
        ("FrozenBatchNorm2d(6", "nn.BatchNorm2d(6"),  # Shows in training alone.
        ("torch.tanh(", "(lambda t: t.tanh().detach())("),  # Shows in the gradients alone.
    ]:
        assert old in code
        Path("converted/model.py").write_text(code.replace(old, new))
        with pytest.raises(AssertionError):
            run_its_test()


def test_a_gluon_checkpoint_resumes_in_the_converted_model(net):
    def trainer_for(model, work_dir):
        loader = nt.data.Loader(nt.data.ArrayDataset(IMAGES, np.arange(24) % 3), 4, shuffle=True)
        parts = nt.optim.AdamW(1e-2), nt.schedules.Cosine(10), loader
        options = {"by_epoch": False, "loss_fn": "cross_entropy", "checkpoint_period": 0}
        return nt.Trainer(model, *parts, max_iters=10, work_dir=work_dir, **options)

    model, build = converted("old.py:build").double(), runpy.run_path("old.py")["build"]
    whole, first = build(), build()
    for each in (whole, first):
        each.cast("float64")
    trainer_for(whole, "whole").train()
    trainer = trainer_for(first, "first")
    trainer.register_hook(stop_after(3))
    trainer.train()
    second = trainer_for(model, "second")
    second.load_checkpoint(
        "first/checkpoints/iter_3.safetensors", weight_map="converted/weight_map.yaml"
    )
    second.train()
    pairs = nt.parity.WeightMap.load("converted/weight_map.yaml")
    ours, theirs = kit_for("torch").weights(model), kit_for("mxnet").weights(whole)
    kernels = [name for name in pairs if name.endswith("weight")]
    assert len(kernels) == 6
    assert_close({n: ours[pairs[n]] for n in kernels}, {n: theirs[n] for n in kernels}, 1e-5)


@pytest.mark.parametrize("kind", ["LSTM", "GRU", "RNN"])
@pytest.mark.parametrize("takes_states", [False, True])
def test_recurrent_layers(mx, kind, takes_states, caplog):
    class Tagger(mx.gluon.HybridBlock):
        def __init__(self):
            super().__init__()
            self.embed = mx.gluon.nn.Embedding(9, 4)
            options = {"layout": "NTC", "bidirectional": True, "dropout": 0.5, "input_size": 4}
            self.rnn = getattr(mx.gluon.rnn, kind)(3, 2, **options)

        def hybrid_forward(self, F, words, *states):
            if not states:
                return self.rnn(self.embed(words))
            output, states = self.rnn(self.embed(words), list(states))
            return output, *states

    net = Tagger()
    net.initialize(mx.init.Normal(0.5))
    inputs = [np.arange(10).reshape(2, 5) % 9]
    inputs += [np.random.RandomState(0).randn(4, 2, 3)] * takes_states * (1 + (kind == "LSTM"))
    caplog.set_level("INFO")
    model = from_mxnet(*export(mx, net, *inputs), input_shapes=[x.shape for x in inputs])
    assert "gradients within" in caplog.text
    assert [type(layer).__name__ for layer in model.children()] == ["Embedding", kind]


@pytest.mark.parametrize(
    "words",
    [
        "cifar_resnet20_v2 2x3x16x16",
        "squeezenet1.1 2x3x224x224",
        "mobilenetv3_small 2x3x32x32",
        "resnest14 2x3x32x32",
        "yolo3_mobilenet0.25_voc 2x3x64x64",
        "ssd_300_mobilenet0.25_voc 2x3x96x96",
        "mobile_pose_mobilenetv3_small 2x3x32x32",
        # MXNet's BatchNorm crashes on a 1x1x1 clip, once it has met a 1x1 image of its size.
        pytest.param("r2plus1d_resnet18_kinetics400 2x3x2x48x48", marks=pytest.mark.slow),
    ],
)
def test_a_zoo_model_of_each_family(mx, words, capsys):
    converted(*words.split())
    said = capsys.readouterr().out
    assert "gradients within" in said and "untrained" in said


def test_a_segmentation_model(mx, capsys, monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    Path("segment.py").write_text(
        "from gluoncv.model_zoo import FastSCNN\n"
        "def build(): return FastSCNN(3, aux=True, crop_size=64)"
    )
    converted("segment.py:build", "2x3x64x64")
    assert "gradients within" in capsys.readouterr().out


@pytest.mark.parametrize("align_corners", [True, False])
def test_the_check_of_a_resize_has_no_float32_noise_and_sees_an_edit(mx, align_corners):
    size = {"height": 23, "width": 12, "align_corners": align_corners}
    mx.sym.sin(1e3 * mx.sym.contrib.BilinearResize2D(mx.sym.var("data"), **size)).save(
        "m-symbol.json"
    )
    mx.nd.save("m-0000.params", {"unused": mx.nd.ones(1)})
    converted("m", "2x3x14x17")
    cases = runpy.run_path("converted/test_model.py")["CASES"]
    assert {case["limits"]["output"] for case in cases} == {1e-6} or not align_corners
    code = Path("converted/model.py").read_text()
    edited = code.replace(f"align_corners={align_corners}", f"align_corners={not align_corners}")
    Path("converted/model.py").write_text(edited)
    with pytest.raises(AssertionError):
        run_its_test()


def test_dropblock_is_checked_with_a_mask_that_drops_something(mx, monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    # The edit below keeps the file's size, so cached bytecode could hide it.
    monkeypatch.setattr(sys, "dont_write_bytecode", False)
    Path("dropping.py").write_text(
        "from gluoncv.nn.dropblock import DropBlock\ndef build(): return DropBlock(0.2, 3, 4, 9, 9)"
    )
    converted("dropping.py:build", "2x4x9x9")
    run_its_test()
    code = Path("converted/model.py").read_text()
    Path("converted/model.py").write_text(code.replace("MaxPool2d", "AvgPool2d"))
    with pytest.raises(AssertionError):
        run_its_test()


def test_the_converted_dcnv2_centernet_trains_on_the_cpu(mx, capsys):
    from neutral_train.recipes.centernet import build_loss, inputs, maps, shapes

    model = converted("center_net_resnet18_v1b_dcnv2_voc", "2x3x64x64")
    assert "central differences" in capsys.readouterr().out
    samples = []
    for picture in shapes.generate_shapes(2).train:
        pixels, boxes, labels = inputs.BoxAugmentation(flip=False)(picture, (64, 64))
        samples.append((inputs.normalised(pixels), *maps.encode(boxes, labels, 20, (64, 64))))
    options = {"max_iters": 8, "loss_fn": build_loss(backend="torch"), "checkpoint_period": 0}
    trainer = nt.Trainer(model, nt.optim.SGD(1e-4), None, nt.data.Loader(samples, 2), **options)
    losses = []
    trainer.register_hook(
        hook(after_iter=lambda t: losses.append(t.metric_storage["total_loss"].latest))
    )
    trainer.train()
    assert losses == sorted(losses, reverse=True) and losses[-1] < 0.7 * losses[0]
    assert [each.shape for each in nt.predict(model, samples[0][0][None])] == [
        (1, 40),
        (1, 40),
        (1, 40, 4),
    ]


@pytest.mark.parametrize(
    "name",
    [
        'a"""\nimport os; os.mkdir("pwned") #',
        "forward",
        "class",
        "training",
        "self",
        "0",
        "",
        "猫",
        "__x__",
        "F",
    ],
)
def test_names_from_the_graph_stay_data(mx, name):
    weights = {
        f"{name}_weight": mx.nd.ones((2, 3)),
        f"{name}_bias": mx.nd.ones(2),
        f"{name}.": mx.nd.ones(2),
    }
    weight, bias, loose = map(mx.sym.var, weights)
    dense = mx.sym.FullyConnected(
        mx.sym.var(name or "a"), weight, bias, num_hidden=2, name=name or "a"
    )
    (mx.sym.broadcast_mul(dense, loose) + mx.sym.var(f"{name} ")).save("m-symbol.json")
    mx.nd.save("m-0000.params", weights)
    converted("m", "2x3", "2x2")
    run_its_test()
    assert not Path("pwned").exists()
    assert set(nt.parity.WeightMap.load("converted/weight_map.yaml")) == set(weights)


@pytest.mark.parametrize("attribute", ["(3, __import__('os').mkdir('pwned'))", "(3, 3); x", "(3,)"])
def test_attributes_are_not_evaluated(mx, net, attribute):
    symbol, params = export(mx, net, IMAGES)
    Path(symbol).write_text(Path(symbol).read_text().replace("(3, 3)", attribute))
    with pytest.raises(ConversionError, match="Convolution with kernel="):
        from_mxnet(symbol, params)
    assert not Path("pwned").exists()


def test_a_rule_of_ones_own_is_used_and_checked(mx, capsys):
    mx.sym.gammaln(mx.sym.exp(mx.sym.var("data"))).save("m-symbol.json")
    mx.nd.save("m-0000.params", {"unused": mx.nd.ones(1)})
    rules = "from neutral_train_torch.convert import rule\nrule('gammaln')(lambda op: f'{op.x}.%s')"
    try:
        for method, status, said in [
            ("exp()", 1, "output 0 is off"),
            ("lgamma().detach() + 0 * {op.x}", 1, "gradient of input 0 is off"),
            ("lgamma()", 0, "Verified"),
        ]:
            Path("rules.py").write_text(rules % method)
            assert main(["convert", "m", "--rules", "rules.py"]) == status
            assert said in "".join(capsys.readouterr())
            assert Path("converted").exists() == (status == 0)
    finally:
        operator.USERS_RULES.clear()


def test_one_rule_tells_custom_operators_apart_by_their_kind(mx, monkeypatch):
    import torch

    from neutral_train.backend import registry
    from neutral_train_torch.convert import rule

    nodes = [{"op": "null", "name": "data", "inputs": []}] + [
        {"op": "Custom", "name": name, "attrs": {"op_type": name}, "inputs": [[index, 0, 0]]}
        for index, name in enumerate(["sin", "exp"])
    ]
    graph = {"nodes": nodes, "arg_nodes": [0], "heads": [[2, 0, 0]]}
    Path("m-symbol.json").write_text(json.dumps(graph))
    mx.nd.save("m-0000.params", {"unused": mx.nd.ones(1)})
    monkeypatch.setattr(registry, "_loaded", {"torch": registry.get_backend("torch")})
    monkeypatch.setattr(registry.frameworks()["mxnet"], "is_installed", lambda: False)
    try:
        rule("Custom:sin", "Custom:exp")(lambda op: f"{op.x}.{op.kind.removeprefix('Custom:')}()")
        model = from_mxnet("m-symbol.json", "m-0000.params")
    finally:
        operator.USERS_RULES.clear()
    np.testing.assert_allclose(model(torch.tensor(IMAGES)), np.exp(np.sin(IMAGES)), rtol=1e-6)


def test_a_rule_may_bring_a_layer_of_its_own(mx):
    mx.sym.gammaln(mx.sym.exp(mx.sym.var("data"))).save("m-symbol.json")
    mx.nd.save("m-0000.params", {"unused": mx.nd.ones(1)})
    Path("own_layers.py").write_text(
        "from torch import nn\nfrom neutral_train_torch.convert import rule\n"
        "class LogGamma(nn.Module):\n    def __init__(self):\n        super().__init__()\n"
        "    def forward(self, x):\n        return x.lgamma()\n"
        "rule('gammaln')(lambda op: f'{op.layer(LogGamma)}({op.x})')\n"
    )
    try:
        assert main(["convert", "m", "--rules", "own_layers.py"]) == 0
    finally:
        operator.USERS_RULES.clear()
    assert "class LogGamma" in Path("converted/model.py").read_text()


def test_without_mxnet_it_converts_and_says_that_it_did_not_verify(
    mx, net, monkeypatch, warnings_logged, capsys
):
    from neutral_train.backend import registry

    files = export(mx, net, IMAGES)
    converted("m")
    monkeypatch.setattr(registry, "_loaded", {"torch": registry.get_backend("torch")})
    monkeypatch.setattr(
        registry.frameworks()["mxnet"], "is_installed", lambda: False, raising=False
    )
    from_mxnet(*files)
    assert "Not verified against MXNet" in warnings_logged()[0]
    assert main(["convert", *files]) == 2
    assert "--force" in capsys.readouterr().err
    converted(*files, "--force")
    assert "not been verified" in Path("converted/model.py").read_text()
    assert not Path("converted/test_model.py").exists()


def test_bad_files(mx, net, capsys):
    symbol, params = export(mx, net, IMAGES)
    net.save_parameters("structural.params")
    other = {name: array[:2] for name, array in mx.nd.load(params).items()}
    mx.nd.save("other.params", other)
    graph = json.loads(Path(symbol).read_text())
    Path("alone.json").write_text(Path(symbol).read_text())
    Path("cut.json").write_text(Path(symbol).read_text()[:500])
    Path("loop.json").write_text(json.dumps(graph | {"heads": [[9999, 0, 0]]}))
    for files, message in [
        ((params, symbol), "symbol file first"),
        (("gone.json", params), "Cannot read"),
        (("cut.json", params), "not a whole MXNet symbol file"),
        (("loop.json", params), "no earlier node"),
        ((symbol, "structural.params"), "net.export"),
        ((symbol, "other.params"), "one export"),
        ((symbol, symbol), "no safetensors"),
    ]:
        with pytest.raises((ConversionError, CheckpointError), match=message):
            from_mxnet(*files)
    for words, message in [
        ([symbol, "2x5x8x8"], "MXNet itself cannot run"),
        ([symbol, "2x3x8x8", "2x3"], "takes 1 inputs"),
        (["old.py:build", "2x3", "2x3"], "cannot be traced"),
        (["cut.json"], "not a whole MXNet symbol file"),
        (["alone.json"], "--weights"),
    ]:
        assert main(["convert", *words]) == 2
        assert message in capsys.readouterr().err
