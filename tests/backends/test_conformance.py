import shutil
import sys
from pathlib import Path

import pytest

import neutral_train as nt
from neutral_train.testing import BackendConformance
from support import ROOT, kit_for, run


class FromKit(BackendConformance):
    def dense(self, weight, bias):
        layer = kit_for(self.backend).linear(*weight.shape[::-1], weight.dtype.name)
        nt.set_value(layer.weight, weight)
        nt.set_value(layer.bias, bias)
        return layer

    def tanh(self):
        return kit_for(self.backend).tanh()

    def batch_norm(self, features):
        return kit_for(self.backend).batch_norm(features, "float64")

    def sequential(self, layers):
        return kit_for(self.backend).sequential(*layers)


@pytest.mark.needs("torch")
class TestPyTorch(FromKit):
    backend = "torch"


@pytest.mark.needs("mxnet")
class TestGluon(FromKit):
    backend = "mxnet"


@pytest.mark.needs("mxnet")
class TestHybridizedGluon(FromKit):
    backend = "mxnet"

    def sequential(self, layers):
        net = super().sequential(layers)
        net.hybridize(static_alloc=True, static_shape=True)
        return net


PYTEST = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", "test_toynet.py"]


def test_a_third_partys_backend_passes():
    shutil.copytree(ROOT / "examples/toy_backend", ".", dirs_exist_ok=True)
    assert "10 passed" in run(PYTEST).stdout


def test_the_suite_catches_planted_faults():
    shutil.copytree(ROOT / "examples/toy_backend", ".", dirs_exist_ok=True)
    faults = {
        "each_optimizer": ("weight *= 1 - lr * group.weight_decay", "weight *= 1.0"),
        "accumulation": ("loss.backward(factor)", "loss.backward(1.0)"),
        "a_bad_batch": ("self._tensors[name].values[...] = values", "pass"),
        "a_checkpoint": ('self._slots = state["parameters"]', "pass"),
        "groups_and": ("gradient.clip(-limit, limit)", "gradient"),
        "evaluating_and_freezing": ("part.frozen = frozen", "pass"),
    }
    source = Path("toynet_backend.py").read_text()
    for right, wrong in faults.values():
        assert right in source
        source = source.replace(right, wrong)
    Path("toynet_backend.py").write_text(source)
    output = run(PYTEST, status=1).stdout
    assert [name for name in faults if f"::test_{name}" not in output] == []
