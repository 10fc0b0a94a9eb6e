import json
import sys
from html.parser import HTMLParser
from pathlib import Path

import numpy as np
import pytest

import neutral_train as nt
from neutral_train.cli import main
from neutral_train.errors import DataError, UsageError
from support import ROOT, run, run_python
from support.twins import cnn, example_for, mlp


def test_a_recording_stands_in_for_the_model(sides):
    a, b, example = sides.twins(cnn)
    path = nt.parity.record(
        a, example, "a.safetensors", loss_fn="cross_entropy", targets=np.arange(2)
    )
    live = nt.parity.compare(a, b, example, loss_fn="cross_entropy", targets=np.arange(2))
    recorded = nt.parity.compare(path, b, example)
    assert recorded.ok and recorded.measurements == live.measurements
    nt.parity.transfer(path, b, example)
    assert "weights" in nt.parity.compare(path, b).passed
    assert nt.parity.compare(path, sides.twins(cnn, "corners")[1]).first_divergence.a == "conv4"
    with pytest.raises(UsageError, match="another example"):
        nt.parity.compare(path, b, example + 1)


@pytest.mark.needs("torch")
def test_format_1_of_a_gluon_recording_and_map_serve_without_mxnet():
    script = """
        import sys, neutral_train as nt
        from support import twins

        folder, parts = sys.argv[1], twins.parts_of("torch")
        recording, port = f"{folder}/gluon_cnn.safetensors", twins.cnn(parts)
        nt.parity.transfer(recording, port, weight_map=f"{folder}/map.yaml")
        print(nt.testing.assert_same(recording, port).passed, "mxnet" in sys.modules)
        print(nt.parity.compare(recording, twins.cnn(parts, "epsilon")).first_divergence.b)
        print(nt.debug.load_batch(f"{folder}/batch.safetensors")[1]["label"].tolist())
    """
    printed = run_python(script, ROOT / "tests/fixtures/parity_1").splitlines()
    assert printed[0].endswith("'weights', 'forward', 'gradients', 'updates'] False")
    assert printed[1:] == ["norm1", "[0, 1]"]


def test_a_damaged_or_foreign_file_is_refused(kit):
    path = nt.parity.record(kit.mlp(), kit.data()[0], "a.safetensors")
    content = path.read_bytes()
    for changed, message in ((content[:-9], "Cannot read"), (content[:-1] + b"\1", "damaged")):
        path.write_bytes(changed)
        with pytest.raises(DataError, match=message):
            nt.parity.compare(path, kit.mlp())
    nt.export_weights(kit.mlp(), path)
    with pytest.raises(DataError, match="is not a recording"):
        nt.parity.compare(path, kit.mlp())


class Page(HTMLParser):
    def __init__(self, text):
        super().__init__()
        self.tags, self.attributes, self.text = [], set(), ""
        self.feed(text)

    def handle_starttag(self, tag, attributes):
        self.tags.append(tag)
        self.attributes |= {name for name, _ in attributes}

    def handle_data(self, data):
        self.text += data


def test_the_page_is_self_contained_and_names_stay_text(kit):
    name = '<script src="x">&\x1b[31m'

    def build(factor):
        return kit.module(lambda net, x: getattr(net, name)(x * factor), **{name: kit.linear(4, 2)})

    report = nt.parity.compare(build(1), build(2), kit.data()[0])
    report.save("report.html"), report.save("report.json")
    page = Page(Path("report.html").read_text())
    assert "script" not in page.tags and not page.attributes & {"src", "href"} and name in page.text
    assert page.tags.count("circle") == len(report.measurements) and "\x1b" not in str(report)
    saved = json.loads(Path("report.json").read_text(), parse_constant=pytest.fail)
    assert (saved["ok"], saved["first_divergence"]["a"], saved["format_version"]) == (
        False,
        name,
        1,
    )


def test_the_command_exits_with_1_on_a_divergence(sides, capsys):
    Path("ports.py").write_text(
        f"from support.twins import mlp, parts_of\na = lambda: mlp(parts_of({sides.a!r}))\n"
        f"b = lambda: mlp(parts_of({sides.b!r}))\nbad = lambda: mlp(parts_of({sides.b!r}), 'scale')"
    )
    assert main(["compare", "ports.py:a", "ports.py:b", "4x6"]) == 0
    assert "No divergence" in capsys.readouterr().out
    assert main(["compare", "ports.py:a", "ports.py:bad", "--report", "r.html", "4x6"]) == 1
    assert "'last' in a" in capsys.readouterr().out and Path("r.html").is_file()
    assert main(["compare", "ports.py:a", "ports.py:b"]) == 2


@pytest.mark.needs("torch", "mxnet")
def test_the_plugin_in_a_users_suite():
    Path("test_port.py").write_text("""
import sys
import numpy as np
import neutral_train as nt

def test_nothing_is_imported_yet():
    assert not {"torch", "mxnet", "neutral_train_mxnet"} & sys.modules.keys()

def test_each(backend):
    assert backend.name == backend and __import__(backend)

def test_port():
    from support.twins import mlp, parts_of
    port = mlp(parts_of("torch"), "activation")
    nt.testing.assert_same(mlp(parts_of("mxnet")), port, np.ones((2, 6)))
""")
    output = run(
        [sys.executable, "-m", "pytest", "-v", "-p", "no:cacheprovider", "test_port.py"], status=1
    ).stdout
    assert "1 failed, 3 passed" in output and "test_each[mxnet] PASSED" in output
    assert "First divergence (forward, eval mode): 'act' in a, 'act' in b" in output


def test_a_loss_or_targets_that_would_go_uncompared_are_refused(sides):
    (a, b, example), labels = sides.twins(mlp), np.zeros(len(example_for(mlp, 0)), int)
    with pytest.raises(UsageError, match="compared in train mode"):
        nt.parity.compare(a, b, example, loss_fn="cross_entropy", targets=labels, modes=["eval"])
    path = nt.parity.record(a, example, "a.safetensors", loss_fn="cross_entropy", targets=labels)
    assert nt.parity.compare(path, b, targets=labels).ok
    with pytest.raises(UsageError, match="other targets"):
        nt.parity.compare(path, b, targets=labels + 1)
