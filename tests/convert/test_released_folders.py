"""What `convert` wrote in each release still passes its test, and still serves the tools."""

import runpy
import shutil
from pathlib import Path

import numpy as np
import pytest

import neutral_train as nt
from support import ROOT

pytestmark = pytest.mark.parametrize("folder", ["port_1", "port_2"])


@pytest.mark.needs("torch")
def test_the_recording_holds_the_model_to_its_numbers(folder):
    shutil.copytree(ROOT / "tests/fixtures" / folder, "port")
    tests = runpy.run_path("port/test_model.py")
    [test] = (each for name, each in tests.items() if name.startswith("test_"))
    assert len(tests["CASES"]) > 1
    for case in tests["CASES"]:
        test(case)
    model = Path("port/model.py")
    model.write_text(model.read_text().replace("F.relu(", "F.elu(").replace("ReLU(", "ELU("))
    with pytest.raises(AssertionError):
        test(tests["CASES"][0])


@pytest.mark.needs("torch", "mxnet")
def test_the_weight_map_pairs_the_model_with_its_original(folder, mx):
    port, nn = ROOT / "tests/fixtures" / folder, mx.gluon.nn
    original = nn.HybridSequential()
    original.add(nn.Conv2D(2, 3), nn.BatchNorm(), nn.Activation("relu"), nn.Dense(3))
    original.initialize(mx.init.Xavier())
    model = runpy.run_path(str(port / "model.py"))["Model"]()
    nt.load_weights(model, port / "weights.safetensors", strict=True)
    images = np.random.default_rng(0).standard_normal((4, 1, 5, 5), np.float32)
    nt.parity.transfer(original, model, images, weight_map=port / "weight_map.yaml")
    np.testing.assert_allclose(nt.predict(model, images), nt.predict(original, images), atol=1e-5)
