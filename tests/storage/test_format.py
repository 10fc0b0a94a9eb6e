import json
import os
import shutil
import zlib
from collections import deque
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays
from safetensors import safe_open
from safetensors.numpy import load_file

import neutral_train as nt
from neutral_train.cli import main
from neutral_train.errors import CheckpointError
from neutral_train.storage import checkpoint_file
from support import (
    ROOT,
    assert_close,
    assert_same_bits,
    format_2,
    jsonl_points,
    run_python,
    stop_after,
)
from support.format_1 import build, build_seeded

FIXTURES = ROOT / "tests/fixtures/format_1"
NUMBERS = st.sampled_from(["?", "u1", ">i2", "i8", "u8", "f2", "f4", ">f8", "c8"])
LEAVES = (
    st.none()
    | st.booleans()
    | st.integers()
    | st.floats()
    | st.text()
    | st.binary()
    | st.builds(Path, st.text("ab/"))
    | st.builds(np.float32, st.integers(0, 9))
    | arrays.arrays(NUMBERS, arrays.array_shapes(min_dims=0, min_side=0)).map(lambda a: a.T)
)
KEYS = st.text("$/a", max_size=3) | st.just("$array") | st.integers(0, 2) | st.tuples(st.none())
TREES = st.recursive(
    LEAVES | st.sets(st.integers(0, 3)),
    lambda inner: (
        st.lists(inner, max_size=3)
        | st.tuples(inner, inner)
        | st.dictionaries(KEYS, inner, max_size=3)
        | st.lists(inner, max_size=2).map(lambda items: deque(items, 5))
    ),
)


def described(node):
    if isinstance(node, (np.ndarray, np.generic)):
        return type(node), node.dtype.name, node.shape, repr(node.tolist())
    if isinstance(node, dict):
        return {key: described(value) for key, value in node.items()}
    if isinstance(node, (list, tuple, deque)):
        return type(node), getattr(node, "maxlen", None), [described(item) for item in node]
    return node if isinstance(node, set) else repr(node)


def write(state):
    checkpoint_file.write(
        Path("file"), {"state": state}, checkpoint_file.Header(0, "file", False, True)
    )


@given(TREES)
def test_any_state_reads_back_the_same(state):
    write(state)
    assert described(checkpoint_file.read(Path("file")).section("state")) == described(state)


@given(st.data())
def test_no_changed_byte_goes_unnoticed(data):
    state = {"weights": np.arange(6.0).reshape(2, 3), "step": 41}
    write(state)
    content = bytearray(Path("file").read_bytes())
    content[data.draw(st.integers(0, len(content) - 1))] ^= data.draw(st.integers(1, 255))
    Path("file").write_bytes(content)
    try:
        found = checkpoint_file.read(Path("file")).section("state")
    except CheckpointError:
        return
    assert described(found) == described(state)  # Padding in the header means nothing.


def test_a_file_is_as_readable_as_any_other(trainer_for):
    trainer_for().train()
    modes = {
        os.stat(f"work_dir/{n}").st_mode
        for n in ("metrics.jsonl", "checkpoints/epoch_0.safetensors")
    }
    assert len(modes) == 1


@pytest.mark.parametrize("run", ["format_1/torch/spec", "format_1/mxnet/spec", "format_2/torch"])
def test_the_documented_checksum_and_layout(run):
    with safe_open(FIXTURES.parent / run / "checkpoints/iter_3.safetensors", "numpy") as file:
        metadata, names = file.metadata(), sorted(file.keys())
        crc = zlib.crc32(
            "".join(f"{k}={v}\n" for k, v in sorted(metadata.items()) if k != "crc32").encode()
        )
        for name in names:
            array = file.get_tensor(name)
            crc = zlib.crc32(
                f"{name} {array.dtype} {list(array.shape)}\n".encode() + array.tobytes(), crc
            )
    assert f"{crc:08x}" == metadata["crc32"]
    assert {"model/0.weight", "optimizer/parameters/0.weight/exp_avg"} <= set(names)
    backend = run.split("/")[1]
    state = json.loads(metadata["state"])
    assert (state["backend"], state["model"]["0.weight"]["$array"]) == (backend, "model/0.weight")


@pytest.mark.parametrize("optimizer", ["spec", "native"])
def test_runs_saved_in_format_1_continue(kit, warnings_logged, optimizer):
    shutil.copytree(FIXTURES / kit.name / optimizer, "old")
    old, new = build(kit, "old", optimizer), build(kit, "new", optimizer)
    old.train()
    new.train()
    assert (old.start_iter, warnings_logged()) == (4, [])
    # Not to the bit: the files were made on another machine.
    assert_close(kit.weights(old.model), kit.weights(new.model), 1e-4)
    for name in ("total_loss", "mse", "lr"):
        np.testing.assert_allclose(jsonl_points("old")[name], jsonl_points("new")[name], 1e-4)
    assert nt.load_weights(new.model, "old/checkpoints/iter_3.safetensors", averaged=True).loaded


def test_runs_saved_in_format_2_continue(kit, warnings_logged):
    shutil.copytree(FIXTURES.parent / "format_2" / kit.name, "old")
    old, new = format_2.build(kit, "old"), format_2.build(kit, "new")
    old.train()
    new.train()
    assert (old.start_iter, warnings_logged()) == (4, [])
    assert_close(kit.weights(old.model), kit.weights(new.model), 1e-4)
    assert_close(*(nt.read_checkpoint(run).weights for run in ("old", "new")), 1e-4)
    assert nt.read_checkpoint("old").hooks["Narrow"]["values"].tolist() == [1.5, -(2.0**-100)]


@pytest.mark.parametrize("backend", ["torch", "mxnet"])
def test_format_2_is_read_without_a_framework(backend):
    script = """
        import sys, neutral_train as nt
        from neutral_train.cli import main
        main(["inspect", sys.argv[1], "--arrays"])
        saved = nt.read_checkpoint(sys.argv[1])
        print(*saved.weights, "|", *saved.left_out, "|", saved.hooks["Narrow"]["values"].dtype)
        assert not {"torch", "mxnet"} & sys.modules.keys()
    """
    file = FIXTURES.parent / "format_2" / backend / "checkpoints/iter_3.safetensors"
    lines = [" ".join(line.split()) for line in run_python(script, file).splitlines()]
    expected = ["Model 20 values in 2 arrays", "Left out 2 frozen weights"]
    expected += ["hooks/Narrow/values bfloat16 [2]"]
    expected += ["0.weight 0.bias 2.weight 2.bias | 3.weight 3.bias | float32"]
    assert [line for line in expected if line not in lines] == []


@pytest.mark.parametrize("stop", [None, 6])
def test_a_run_with_no_experiment_goes_on_as_its_release_would_have(kit, stop):
    shutil.copytree(FIXTURES / kit.name / "seeded", "old")
    if stop:  # And so does the next resume, from a file of this release.
        first = build_seeded(kit, "old")
        first.register_hook(stop_after(stop))
        first.train()
    old, new = build_seeded(kit, "old"), build_seeded(kit, "new")
    old.train()
    new.train()
    expected = load_file("old/end.safetensors")
    assert old.start_iter == (stop or 3) + 1
    assert_close(kit.weights(old.model), expected, 1e-12)
    with pytest.raises(AssertionError):
        assert_close(kit.weights(new.model), expected, 1e-3)


def test_many_bytes_in_a_hooks_state_are_stored_as_an_array():
    write(content := os.urandom(51_000_000))
    assert checkpoint_file.read(Path("file")).section("state") == content


def test_state_that_is_too_long_for_the_header_is_named(monkeypatch):
    monkeypatch.setattr(checkpoint_file, "_MOST_HEADER_BYTES", 1000)
    with pytest.raises(CheckpointError, match="lists in its state take over"):
        write(list(range(1000)))


@pytest.mark.parametrize("backend", ["torch", "mxnet"])
def test_inspect_needs_no_framework(backend):
    script = """
        import sys
        from neutral_train.cli import main
        assert main(["inspect", sys.argv[1], "--arrays"]) == 0
        assert not {"torch", "mxnet"} & sys.modules.keys()
    """
    output = run_python(script, FIXTURES / backend / "spec/checkpoints/iter_3.safetensors")
    lines = [" ".join(line.split()) for line in output.splitlines()]
    expected = [f"Backend {backend}", "Completed 1 epochs, 4 iterations, 4 updates"]
    expected += ["Optimizer AdamW, with state for 5 parameters", "model/0.weight float32 [8, 4]"]
    assert [line for line in expected if line not in lines] == []


def test_inspect_reports_damage_and_prints_names_as_text(trainer_for, capsys):
    trainer = trainer_for()
    trainer.log(**{"\x1b[2Jloss": 1})
    trainer.save_checkpoint("mine")
    assert main(["inspect", "work_dir/checkpoints/mine"]) == 0
    assert "\\x1b[2Jloss" in capsys.readouterr().out
    Path("cut").write_bytes(Path("work_dir/checkpoints/mine").read_bytes()[:-1])
    assert main(["inspect", "cut"]) == 2
    assert "cut is cut short" in capsys.readouterr().err


def test_a_checkpoint_is_read_without_a_trainer(kit, trainer_for):
    trainer = trainer_for()
    trainer.register_hook(nt.EMAHook(0.5))
    trainer.train()
    saved = nt.read_checkpoint("work_dir")
    assert (saved.path.name, saved.backend) == ("epoch_1.safetensors", kit.name)
    assert (saved.num_epochs_completed, saved.num_iters_completed) == (2, trainer.max_iters)
    assert_same_bits(saved.weights, kit.weights(trainer.model))
    assert all(type(a) is np.ndarray for a in saved.hooks["EMAHook"]["averages"].values())
    assert nt.read_checkpoint("work_dir/checkpoints/epoch_0.safetensors").num_epochs_completed == 1
