"""`summary`, `compare` and `convert` on a Module checkpoint."""

import re
import sys
from pathlib import Path

import pytest

from neutral_train.cli import main
from support import kit_for

pytestmark = pytest.mark.needs("torch", "mxnet")


@pytest.fixture(autouse=True)
def checkpoint(monkeypatch):
    kit_for("mxnet")
    from mxnet import init, mod, sym

    monkeypatch.setattr(sys, "path", list(sys.path))
    x = sym.Convolution(sym.var("data"), kernel=(3, 3), num_filter=4, name="conv")
    x = sym.Activation(sym.BatchNorm(x, name="bn"), "relu", name="relu")
    x = sym.FullyConnected(sym.Dropout(x, p=0.25), num_hidden=3, name="fc")
    module = mod.Module(sym.SoftmaxOutput(x, name="softmax"))
    module.bind([("data", (2, 1, 5, 5))], [("softmax_label", (2,))])
    module.init_params(init.Normal(0.5))
    module.save_checkpoint("m", 7)


def test_summary_lists_the_operators_with_or_without_weights(capsys):
    for _ in range(2):
        assert main(["summary", "m-symbol.json", "2x1x5x5"]) == 0
        said = capsys.readouterr().out
        assert re.search(r"conv +Convolution +2x4x3x3 +\S+ B +40 +yes", said)
        assert re.search("Parameters +159,", said)
        Path("m-0007.params").unlink(missing_ok=True)
    assert main(["summary", "m", "2x1x5x5", "--output", "relu"]) == 0
    assert re.search("Outputs +2x4x3x3", capsys.readouterr().out)
    assert main(["summary", "m", "2x3x2x2"]) == 2
    assert "'conv' (Convolution) got 2x3x2x2" in capsys.readouterr().err


def test_compare_accepts_the_conversion_and_finds_an_edit(capsys):
    assert main(["convert", "m-symbol.json", "2x1x5x5"]) == 0
    said = capsys.readouterr().out
    assert '"cross_entropy"' in said and "gradients within" in said and "backward" not in said
    code = Path("converted/model.py").read_text()
    for n, (old, new, found) in enumerate(
        [
            ("", "", r"updates +same"),
            ("eps=0.001", "eps=0.01", "epsilon is 0.001 in a"),
            ("0.25", "0.5", r"dropout rates are \[0.25\] in a"),
            ("F.relu(", "F.elu(", "'relu' in a"),
        ]
    ):
        assert old in code
        Path(f"twin{n}.py").write_text(code.replace(old, new))
        assert main(["compare", "m-symbol.json", f"twin{n}.py:Model", "4x1x5x5"]) == bool(old)
        assert re.search(found, capsys.readouterr().out)


def test_a_live_block_with_a_head_gives_logits_in_training(capsys):
    import torch

    Path("imported.py").write_text(
        "import mxnet as mx\n"
        "def build(): return mx.gluon.SymbolBlock.imports("
        "'m-symbol.json', ['data', 'softmax_label'], 'm-0007.params')"
    )
    assert main(["convert", "imported.py:build", "2x1x5x5", "2"]) == 0
    assert '"cross_entropy"' in capsys.readouterr().out
    exec(Path("converted/model.py").read_text(), scope := {})
    for training in (True, False):
        sums = scope["Model"]().train(training)(torch.randn(4, 1, 5, 5), torch.zeros(4)).sum(1)
        assert torch.allclose(sums, torch.ones(4)) != training


def test_output_is_a_layer_and_no_longer_the_folder(capsys):
    assert main(["convert", "m", "--output", "relu", "-o", "ported", "--no-verify"]) == 0
    assert "Linear" not in Path("ported/model.py").read_text()
    for model in ("m", "resnet18_v1"):
        assert main(["convert", model, "--output", "some/folder"]) == 2
        assert "use -o" in capsys.readouterr().err
