import argparse
import io
import json
import os
import pickle
import struct
import sys
import tarfile
import types
import zipfile
from collections import OrderedDict, defaultdict, deque
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import neutral_train as nt
from neutral_train.errors import CheckpointError
from neutral_train.weights.sources import read_weights
from support import assert_same_bits, kit_for, run_python

# PyTorch warns of each old or young feature that these files are made with.
pytestmark = [pytest.mark.needs("torch"), pytest.mark.filterwarnings("ignore::UserWarning")]

FLOAT8 = ["float8_e4m3fn", "float8_e5m2"]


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
        lambda model: {"student": model.state_dict(), "losses": np.ones(3)},
        lambda model: model,
    ],
    ids=["bare", "parameters", "nested", "deep", "beside_numpy", "whole_module"],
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
        from neutral_train.weights.sources import read_weights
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


def test_a_modules_extra_state(save):
    import torch

    class Layer(torch.nn.Linear):
        extra = None

        def get_extra_state(self):
            return self.extra

        def set_extra_state(self, state):
            self.extra = state

    old, new = Layer(1, 1), Layer(1, 1)
    old.extra = [torch.tensor(2.5), {"step": 3, "tag": b"\xff"}]
    save(old.state_dict())
    nt.load_weights(new, "file", strict=True)
    assert new.extra == old.extra
    old.extra = {"options": argparse.Namespace()}
    save(old.state_dict())
    with pytest.raises(CheckpointError, match="_extra_state holds objects"):
        nt.load_weights(new, "file")
    nt.load_weights(new, old.state_dict())
    assert new.extra == old.extra


def assert_read_as(expected):
    found = read_weights("file", False)
    assert found.keys() == expected.keys()
    for name, tensor in expected.items():
        wide = tensor.cdouble() if tensor.is_complex() else tensor.double()
        with np.errstate(invalid="ignore"):  # Some codes are signalling NaNs.
            np.testing.assert_array_equal(found[name], wide.numpy(force=True), name)
        assert found[name].shape == tensor.shape


def every_code(names):
    import torch

    codes = torch.arange(256, dtype=torch.uint8).reshape(16, 16)
    types = {name: getattr(torch, name) for name in names if hasattr(torch, name)}
    return {name: codes.clone().view(dtype) for name, dtype in types.items()}


def test_the_newer_types(save):
    saved = every_code([*FLOAT8, "float8_e4m3fnuz", "float8_e5m2fnuz", "float8_e8m0fnu"])
    saved |= every_code(["uint16", "uint32", "uint64", "complex32"])
    saved |= {f"{name}.part": each.t()[1:, ::2] for name, each in saved.items()}
    saved |= {f"{name}.one": each[0, 1] for name, each in saved.items()}
    save(saved)
    assert_read_as(saved)


def test_safetensors_in_types_that_numpy_lacks():
    import torch
    from safetensors.torch import save_file

    saved = every_code([*FLOAT8, "bfloat16", "float32"]) | {"one": torch.ones(()).bfloat16()}
    save_file(saved, "file")
    assert_read_as(saved)


@pytest.mark.parametrize(("dtype", "fix"), [("F4", "float32|Upgrade"), ("F7_NEW", "Upgrade")])
def test_safetensors_in_a_type_that_cannot_be_read(dtype, fix):
    header = json.dumps({"w": {"dtype": dtype, "shape": [2], "data_offsets": [0, 1]}}).encode()
    Path("file").write_bytes(struct.pack("<Q", len(header)) + header + b"\0")
    with pytest.raises(CheckpointError, match=f"{dtype}.*({fix})"):
        read_weights("file", False)


def test_lazy_views_and_sparse_tensors(save):
    import torch

    z, gaps = (
        torch.tensor([1 + 2j, 3 - 4j]),
        torch.tensor([[0, 1.5, 0], [0, 0, 0], [2, 0, 3]])[:, 1:],
    )
    repeats = torch.sparse_coo_tensor([[0, 2, 0]], [[1.0, 2], [3, 4], [5, 6]], (4, 2))
    saved = {"conjugate": z.conj(), "negative": z.clone().conj().imag, "repeats": repeats}
    saved |= {"coo": gaps.to_sparse(), "csr": gaps.to_sparse_csr(), "csc": gaps.to_sparse_csc()}
    assert (saved["negative"].is_neg(), saved["conjugate"].is_conj()) == (True, True)
    save(saved)
    assert_read_as({name: each.to_dense() for name, each in saved.items()})


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_quantized_tensors_and_layers(save):
    import torch

    x, scales, zeros = torch.randn(2, 3), torch.tensor([0.1, 0.02, 0.3]), torch.tensor([1, 0, 7])
    kinds = (torch.qint8, torch.quint8, torch.qint32)
    saved = {str(kind): torch.quantize_per_tensor(x, 0.03, 5, kind) for kind in kinds}
    saved["channels"] = torch.quantize_per_channel(x, scales, zeros, 1, torch.qint8)
    save(saved)
    assert_read_as({name: each.dequantize() for name, each in saved.items()})
    model = torch.nn.Sequential(torch.nn.Linear(3, 2))
    small = torch.ao.quantization.quantize_dynamic(model)
    save(small.state_dict())
    assert nt.load_weights(model, "file").missing == []
    assert torch.equal(model[0].weight, small[0].weight().dequantize())
    with pytest.raises(CheckpointError, match="channels has no plain values"):
        nt.load_weights(model, {"channels": saved["channels"]})


@pytest.mark.parametrize("protocol", [2, 5])
def test_numpy_arrays_and_a_dicts_subclass(protocol):
    import torch

    grid = np.arange(6.0).reshape(2, 3)
    arrays = {"c": grid, "f": grid.T, "big": grid.astype(">i2"), "none": grid[:0]}
    torch.save({"model": defaultdict(list, arrays)}, "file", pickle_protocol=protocol)
    assert_read_as({name: torch.tensor(each.astype(float)) for name, each in arrays.items()})


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (lambda t: t.ones(2, device="meta"), "meta device"),
        (lambda t: t.zeros(2, dtype=t.uint8).view(t.bits8), "type bits8"),
        (lambda t: t.quantize_per_tensor(t.ones(2), 1, 0, t.quint4x2), "type quint4x2"),
        (lambda t: t.eye(2).to_sparse_bsr((1, 1)), r"sparse_bsr.*to_dense"),
        (lambda t: t.nested.nested_tensor([t.ones(1), t.ones(2)]), "nested_tensor"),
    ],
)
def test_a_tensor_that_cannot_be_read_is_refused_unless_it_is_no_weight(save, make, cause):
    import torch

    save({"plain": torch.ones(2), "odd": make(torch)})
    with pytest.raises(CheckpointError, match=f"In file, odd .*{cause}"):
        read_weights("file", False)
    save({"model": {"plain": torch.ones(2)}, "odd": make(torch)})
    assert_read_as({"plain": torch.ones(2)})


def test_a_file_without_checksums_or_without_values():
    import torch
    from torch import serialization

    if not hasattr(serialization, "set_crc32_options"):
        pytest.skip("This PyTorch always writes checksums.")
    saved = {"w": torch.full((4,), 1.5)}
    serialization.set_crc32_options(False)
    try:
        torch.save(saved, "file")
    finally:
        serialization.set_crc32_options(True)
    assert_read_as(saved)
    with serialization.skip_data():
        torch.save(saved, "file")
    with pytest.raises(CheckpointError, match="skip_data"):
        read_weights("file", False)
    torch.save(saved, "file")
    Path("file").write_bytes(
        Path("file").read_bytes().replace(saved["w"].numpy().tobytes(), bytes(16))
    )
    with pytest.raises(CheckpointError, match="damaged"):
        read_weights("file", False)


def test_a_file_from_a_big_endian_machine():
    import torch

    names = ["float32", "bfloat16", "int64", "complex64"]
    saved = {name: torch.arange(1, 5).to(getattr(torch, name)) for name in names}
    widths = {f"little/data/{number}": width for number, width in enumerate([4, 2, 8, 4])}
    torch.save(saved, "little")
    with zipfile.ZipFile("little") as little, zipfile.ZipFile("file", "w") as big:
        for name in little.namelist():
            swapped = np.frombuffer(little.read(name), f"u{widths.get(name, 1)}").byteswap()
            big.writestr(name, b"big" if name.endswith("byteorder") else swapped.tobytes())
    assert_read_as(torch.load("file", weights_only=True))
    assert_read_as(saved)


def pickled(value, identities=()):
    class Pickler(pickle.Pickler):
        def persistent_id(self, each):
            return dict(identities).get(each) if isinstance(each, str) else None

    Pickler(buffer := io.BytesIO(), 2).dump(value)
    return buffer.getvalue()


class Reduces:
    def __init__(self, *how):
        self.how = how

    def __reduce__(self):
        return self.how


def write_tar(**parts):
    with tarfile.open("file", "w", format=tarfile.PAX_FORMAT) as archive:
        for name, content in parts.items():
            member = tarfile.TarInfo(name)
            member.size = len(content)
            archive.addfile(member, io.BytesIO(content))


def test_the_tar_layout():
    import torch

    storages = pickled(1) + pickled((10, "cpu", torch.FloatStorage))
    storages += struct.pack("<q8f", 8, *range(8)) + pickled([(11, 10, 5, 3)])
    tensors = pickled(2) + pickled((20, 10, torch.FloatTensor))
    tensors += struct.pack("<i4x5q", 2, 2, 3, 1, 2, 1)
    tensors += pickled((21, 11, torch.FloatTensor)) + struct.pack("<i4x3q", 1, 2, 1, 1)
    parameter = Reduces(torch.nn.Parameter, (), ("first", None, None, True, False))
    saved = pickled(OrderedDict(weight=parameter, bias="second"), {"first": "20", "second": "21"})
    write_tar(sys_info=pickled({}), pickle=saved, tensors=tensors, storages=storages)
    assert_read_as(torch.load("file", weights_only=False))
    assert_read_as({"weight": torch.tensor([[1, 3, 5], [2, 4, 6]]), "bias": torch.tensor([6, 7])})
    write_tar(sys_info=pickled({}), pickle=saved, tensors=tensors, storages=storages[:-40])
    with pytest.raises(CheckpointError, match="cut short"):
        read_weights("file", False)
    write_tar(notes=b"text")
    with pytest.raises(CheckpointError, match="a tar file, but not one from torch"):
        read_weights("file", False)


def test_a_view_of_a_storage_in_the_stream_layout():
    import torch

    tensor = Reduces(torch._utils._rebuild_tensor, ("view", 0, (2,), (1,)))
    identity = ("storage", torch.FloatStorage, "0", "cpu", 4, ("1", 2, 2))
    start = pickled(torch.serialization.MAGIC_NUMBER) + pickled(1001) + pickled({})
    end = pickled(["0"]) + struct.pack("<q4f", 4, *range(4))
    Path("file").write_bytes(start + pickled({"w": tensor}, {"view": identity}) + end)
    assert_read_as(torch.load("file", weights_only=False))
    assert_read_as({"w": torch.tensor([2, 3])})


@given(st.data())
def test_a_cut_file_is_an_error(save, source, data):
    save(source.state_dict())
    content = Path("file").read_bytes()
    Path("file").write_bytes(content[: data.draw(st.integers(0, len(content) - 1))])
    with pytest.raises(CheckpointError, match="file"):
        read_weights("file", False)


@pytest.mark.parametrize(
    ("offset", "stride"), [(3, 1), (0, 4), (0, -1), (-1, 1), (0, 2**61), (0, 2**62 - 1)]
)
def test_a_view_outside_its_storage_is_an_error(offset, stride):
    import torch

    storage = torch.zeros(4).storage()
    torch.save(
        {"w": Reduces(torch._utils._rebuild_tensor, (storage, offset, (2,), (stride,)))}, "file"
    )
    with pytest.raises(CheckpointError, match="outside"):
        read_weights("file", False)
