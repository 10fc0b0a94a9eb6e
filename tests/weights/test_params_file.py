import struct
import tracemalloc
from contextlib import suppress
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays

import neutral_train as nt
from neutral_train.errors import CheckpointError
from neutral_train.weights.params_file import read_params
from support import assert_same_bits, kit_for, run_python

FILE = Path("file.params")
TYPES = st.sampled_from(["f2", "f4", "f8", "u1", "i1", "i4", "i8", "?"])
NAMES = st.text(st.characters(codec="utf-8", exclude_characters="\0"), min_size=1)


@pytest.fixture
def mx():
    kit_for("mxnet")
    import mxnet

    return mxnet


def by_hand(shape=(2,), count=1, name_length=1):
    array = struct.pack(f"<Iii{len(shape)}qiii", 0xF993FAC9, 0, len(shape), *shape, 1, 0, 0)
    return (
        struct.pack("<QQQ", 0x112, 0, count)
        + array
        + bytes(8)
        + struct.pack("<QQ", 1, name_length)
        + b"w"
    )


@pytest.mark.needs("mxnet")
@given(
    st.dictionaries(
        NAMES, arrays.arrays(TYPES, arrays.array_shapes(max_dims=5, max_side=3)), min_size=1
    )
)
def test_whatever_mxnet_writes_reads_back(mx, saved):
    mx.nd.save(str(FILE), {name: mx.nd.array(a, dtype=a.dtype) for name, a in saved.items()})
    found = read_params(FILE)
    assert {n: (a.dtype, a.shape, a.tobytes()) for n, a in found.items()} == {
        n: (a.dtype, a.shape, a.tobytes()) for n, a in saved.items()
    }


@pytest.mark.needs("mxnet")
def test_scalars_bfloat16_and_sparse_rows(mx):
    with mx.np_shape():
        mx.nd.save(str(FILE), {"scalar": mx.nd.array(np.array(2.5)), "none": mx.nd.zeros((0, 3))})
    assert {n: a.tolist() for n, a in read_params(FILE).items()} == {"scalar": 2.5, "none": []}
    rows = mx.nd.array([[1, 2], [-3, 0.5]])
    low = mx.nd.amp_cast(rows, dtype=np.dtype([("bfloat16", np.uint16)]))
    sparse = rows.tostype("row_sparse")
    sparse.wait_to_read()  # MXNet's writer notes the stored shape before it waits.
    mx.nd.save(str(FILE), {"sparse": sparse, "low": low})
    assert [a.tolist() for a in read_params(FILE).values()] == [rows.asnumpy().tolist()] * 2
    mx.nd.save(str(FILE), {"gaps": mx.nd.array([[0], [1]]).tostype("row_sparse")})
    with pytest.raises(CheckpointError, match="rows left out"):
        read_params(FILE)
    mx.nd.save(str(FILE), {"csr": rows.tostype("csr")})
    with pytest.raises(CheckpointError, match="sparse array in CSR form"):
        read_params(FILE)
    mx.nd.save(str(FILE), [rows])
    with pytest.raises(CheckpointError, match="without names"):
        read_params(FILE)


@pytest.mark.needs("mxnet")
@pytest.mark.parametrize("start", [struct.pack("<Iiq", 0xF993FAC8, 1, 2), struct.pack("<II", 1, 2)])
def test_the_older_layouts_read_as_mxnet_reads_them(mx, start):
    array = start + struct.pack("<iiiff", 1, 0, 0, 1.5, -2)
    FILE.write_bytes(struct.pack("<QQQ", 0x112, 0, 1) + array + struct.pack("<QQ", 1, 1) + b"w")
    assert (
        read_params(FILE)["w"].tolist()
        == mx.nd.load(str(FILE))["w"].asnumpy().tolist()
        == [1.5, -2]
    )


@pytest.mark.parametrize(
    "lie",
    [
        {"shape": (2**15, 2**15)},
        {"shape": (2**39,) * 3},
        {"shape": (-2,)},
        {"count": 2**60},
        {"name_length": 2**32},
    ],
)
def test_sizes_are_checked_before_anything_is_allocated(lie):
    FILE.write_bytes(by_hand())
    assert read_params(FILE)["w"].tolist() == [0, 0]
    FILE.write_bytes(by_hand(**lie))
    tracemalloc.start()
    with pytest.raises(CheckpointError, match=r"file\.params is not a whole"):
        read_params(FILE)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 1_000_000


@given(st.data())
def test_a_cut_file_is_refused_and_a_changed_one_never_crashes(data):
    content = bytearray(by_hand())
    position = data.draw(st.integers(0, len(content) - 1))
    FILE.write_bytes(content[:position])
    with pytest.raises(CheckpointError):
        read_params(FILE)
    content[position] = data.draw(st.integers(0, 255))
    FILE.write_bytes(content)
    with suppress(CheckpointError):
        assert sum(array.size for array in read_params(FILE).values()) < len(content)


@pytest.fixture
def saved_net(mx):
    gluon_kit = kit_for("mxnet")
    net = gluon_kit.mlp(norm=True)
    for number, parameter in enumerate(net.collect_params().values()):
        parameter.set_data(parameter.data() + number + 1)
    net.hybridize()
    net(gluon_kit.array(gluon_kit.data()[0]))
    net.save_parameters("structural.params")
    net.export("exported")
    return gluon_kit.weights(net)


@pytest.mark.needs("mxnet")
@pytest.mark.parametrize("name", ["structural.params", "exported-0000.params"])
def test_both_namings_load_on_either_backend(saved_net, kit, warnings_logged, name):
    model = kit.mlp(norm=True)  # On Gluon its layers now have other numbers.
    nt.load_weights(model, name, strict=True)
    assert_same_bits(kit.weights(model), saved_net)
    assert warnings_logged() == []


@pytest.mark.needs("mxnet", "torch")
def test_mxnet_is_not_needed(saved_net):
    script = """
        import sys, neutral_train as nt, support
        for name in ("structural.params", "exported-0000.params"):
            model = support.kit_for("torch").mlp(norm=True)
            nt.load_weights(model, name, strict=True)
            print(model[1].running_var.sum().item(), "mxnet" in sys.modules)
    """
    assert run_python(script) == f"{saved_net['1.running_var'].sum()} False\n" * 2


@pytest.mark.needs("mxnet", "torch")
def test_an_export_that_differs_in_layout_is_not_guessed_at(saved_net):
    model = kit_for("torch").mlp((4, 8, 5), norm=True)
    with pytest.raises(CheckpointError, match="nothing was loaded"):
        nt.load_weights(model, "exported-0000.params")
    dense = min(name for name in read_params(Path("exported-0000.params")) if "dense" in name)
    rename = {dense[4:]: "0.weight"}.get
    report = nt.load_weights(model, "exported-0000.params", rename=rename)
    assert report.loaded + report.mismatched == ["0.weight"]


@pytest.mark.needs("mxnet")
def test_a_zoo_models_export_fills_a_new_uninitialised_net_with_another_head(mx):
    from mxnet.gluon.model_zoo import vision

    old = vision.resnet18_v1(classes=3, thumbnail=True)
    old.initialize()
    old.hybridize()
    x = mx.nd.random.uniform(shape=(1, 3, 16, 16))
    old(x)
    old.export("zoo")
    new = vision.resnet18_v1(classes=5, thumbnail=True)
    report = nt.load_weights(new, "zoo-0000.params")
    assert (report.mismatched, report.missing, report.unused) == (
        ["output.weight", "output.bias"],
        [],
        [],
    )
    np.testing.assert_allclose(new.features(x).asnumpy(), old.features(x).asnumpy(), rtol=1e-5)


@pytest.mark.needs("mxnet")
def test_gluons_own_names_without_marks_with_another_prefix_or_with_a_gap(mx):
    gluon_kit = kit_for("mxnet")

    def scoped(prefix):
        net = mx.gluon.nn.HybridSequential(prefix=prefix)
        with net.name_scope():
            net.add(mx.gluon.nn.Dense(2, in_units=2), mx.gluon.nn.Dense(2, in_units=2))
        net.initialize()
        return net

    old, new, unscoped = scoped("old_"), scoped("new_"), [gluon_kit.mlp((2, 2, 2)) for _ in "ab"]
    old.collect_params().save(str(FILE))
    nt.load_weights(new, FILE, strict=True, rename={"old_": "new_"})
    assert_same_bits(gluon_kit.weights(new), gluon_kit.weights(old))
    unscoped[0][2].collect_params().save(str(FILE))  # Either of the two layers would fit.
    with pytest.raises(CheckpointError, match="nothing was loaded"):
        nt.load_weights(unscoped[1], FILE)
