import argparse
import os
import sys
import types
from collections import deque
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import neutral_train as nt
from neutral_train.errors import CheckpointError
from neutral_train.weights._sources import read_weights
from support import assert_same_bits, kit_for, run_python

pytestmark = pytest.mark.needs("torch")


@pytest.fixture(params=[True, False], ids=["zip", "legacy"])
def save(request):
    import torch

    return lambda saved: torch.save(saved, "file", _use_new_zipfile_serialization=request.param)


@pytest.fixture
def source():
    model = kit_for("torch").mlp(norm=True)
    for parameter in model.parameters():
        parameter.data += 1
    return model


@pytest.mark.parametrize(
    "wrap",
    [
        lambda model: model.state_dict(),
        lambda model: model.state_dict(keep_vars=True),
        lambda model: {"state_dict": model.state_dict(), "args": argparse.Namespace(lr=1)},
        lambda model: {"run": {"student": model.state_dict()}, "epoch": np.int64(3)},
        lambda model: model,
    ],
    ids=["bare", "parameters", "nested", "deep", "whole_module"],
)
def test_bare_and_nested_files_load_on_either_backend(kit, save, source, wrap):
    save(wrap(source))
    model = kit.mlp(norm=True)
    nt.load_weights(model, "file", strict=True)
    assert_same_bits(kit.weights(model), kit_for("torch").weights(source))


def test_a_checkpoint_of_core_pytorch_utils_opens_without_that_package(
    kit, save, source, monkeypatch
):
    package = types.ModuleType("cpu")
    package.MetricStorage = type("MetricStorage", (dict,), {"__module__": "cpu"})
    package.HistoryBuffer = type("HistoryBuffer", (), {"__module__": "cpu"})
    storage, history = package.MetricStorage(), package.HistoryBuffer()
    history.values = deque([np.float64(0.5)], maxlen=20)
    storage["loss"] = storage.latest = history
    optimizer = kit_for("torch").native_adam(source, 0.0)
    source(kit_for("torch").array(kit.data()[0])).sum().backward()
    optimizer.step()
    with monkeypatch.context() as patch:
        patch.setitem(sys.modules, "cpu", package)
        parts = {"model": source.state_dict(), "optimizer": optimizer.state_dict()}
        save(
            {"epoch": 3, **parts, "metric_storage": storage, "hooks": {"Ema": source.state_dict()}}
        )
    model = kit.mlp(norm=True)
    nt.load_weights(model, "file", strict=True)
    assert_same_bits(kit.weights(model), kit_for("torch").weights(source))


def test_nothing_in_a_file_is_run_and_pytorch_is_not_needed(save, source):
    class MakesAFolder:
        def __reduce__(self):
            return os.mkdir, ("made_by_the_file",)

    save({"model": source.state_dict(), "extra": MakesAFolder()})
    script = """
        import sys
        from neutral_train.weights._sources import read_weights
        print(len(read_weights("file", False)), "torch" in sys.modules)
    """
    assert run_python(script) == "8 False\n"
    assert os.listdir() == ["file"]


def test_types_views_and_shared_storage(save):
    import torch

    base = torch.arange(24).reshape(2, 3, 4) - 5
    names = ["float64", "float32", "float16", "bfloat16", "complex64", "bool"]
    names += ["int64", "int32", "int16", "int8", "uint8"]
    saved = {name: base.to(getattr(torch, name)) for name in names}
    saved |= {"turned": base.permute(2, 0, 1), "part": base[1, ::2, 1:], "scalar": base[1, 2, 3]}
    saved |= {"empty": base[:0], "repeated": base[0, 0].expand(3, 4)}
    save(saved)
    found = read_weights("file", False)
    assert {n: a.tolist() for n, a in found.items()} == {n: t.tolist() for n, t in saved.items()}


def test_bfloat16_safetensors():
    import torch
    from safetensors.torch import save_file

    saved = {
        "low": torch.randn(2, 3).bfloat16(),
        "one": torch.ones(()).bfloat16(),
        "full": torch.ones(2),
    }
    save_file(saved, "file")
    found = read_weights("file", False)
    assert {n: a.tolist() for n, a in found.items()} == {n: t.tolist() for n, t in saved.items()}


@given(st.data())
def test_a_cut_file_is_an_error(save, source, data):
    save(source.state_dict())
    content = Path("file").read_bytes()
    Path("file").write_bytes(content[: data.draw(st.integers(0, len(content) - 1))])
    with pytest.raises(CheckpointError, match="file"):
        read_weights("file", False)


def test_a_view_outside_its_storage_is_an_error():
    from neutral_train.weights._pth_file import Tensor, _Storage

    storage = _Storage("FloatStorage", "0", bytes(16))
    assert Tensor(storage, 2, (2,), (1,)).read().tolist() == [0, 0]
    for offset, stride in [(3, 1), (0, 4), (0, -1), (-1, 1), (0, 2**61), (0, 2**62 - 1)]:
        with pytest.raises(ValueError, match="outside"):
            Tensor(storage, offset, (2,), (stride,)).read()
    with pytest.raises(ValueError, match="outside"):
        Tensor(_Storage("FloatStorage", "0", b""), 0, (5,), (1,)).read()
