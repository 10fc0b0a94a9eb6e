import json
import signal
import subprocess
import sys
import time
import urllib.request
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from tensorboard.compat.proto import event_pb2, summary_pb2
from tensorboard.summary.writer.record_writer import RecordWriter
from tensorboard.util.tensor_util import make_tensor_proto
from tensorboardX import SummaryWriter

import neutral_train as nt
from neutral_train.cli import main
from neutral_train.utils.ports import free_port
from support import tensorboard_events

Value = summary_pb2.Summary.Value


def write(folder, values):
    """With TensorBoard's own writer."""
    Path(folder).mkdir(parents=True, exist_ok=True)
    path = Path(folder, "events.out.tfevents.1.host")
    writer = RecordWriter(path.open("wb"))
    for step, value in enumerate(values):
        summary = summary_pb2.Summary(value=[value])
        writer.write(
            event_pb2.Event(step=step, wall_time=step / 7, summary=summary).SerializeToString()
        )
    writer.close()
    return path


def curve(count, tag="loss"):
    return [Value(tag=tag, simple_value=np.exp(-n / count)) for n in range(count)]


def test_all_of_50_000_points_equal_tensorboards_own_reader():
    write("run", curve(50_000))
    expected = [(p.step, p.value, p.wall_time) for p in tensorboard_events("run").Scalars("loss")]
    assert len(expected) == 50_000 and nt.debug.read_events("run").scalars == {"loss": expected}


def test_images_histograms_text_and_folders_from_tensorboardx():
    pixels, values = (
        np.arange(36, dtype="uint8").reshape(3, 4, 3),
        np.random.RandomState(0).randn(99),
    )
    with SummaryWriter("logs/a") as first, SummaryWriter("logs/b") as second:
        first.add_image("picture", pixels, 3, dataformats="HWC")
        first.add_histogram("weights", values, 4)
        first.add_text("note", "héllo", 5)
        second.add_scalar("loss", 0.5, 6)
    events = nt.debug.read_events("logs")
    assert events.tags == ["a/picture", "a/weights", "a/note/text_summary", "b/loss"]
    np.testing.assert_array_equal(events.images["a/picture"][0].value, pixels)
    (histogram,) = events.histograms["a/weights"]
    assert (histogram.counts.sum(), histogram.edges[0], histogram.edges[-1]) == (
        99,
        min(values),
        max(values),
    )
    assert events.texts["a/note/text_summary"][0][:2] == (5, "héllo")
    assert nt.debug.read_events("logs/b").scalars["loss"][0][:2] == (6, 0.5)


def test_tensors_as_tensorflow_2_writes_them():
    def value(tag, content, plugin=None):
        metadata = plugin and {"plugin_data": {"plugin_name": plugin}}
        return Value(tag=tag, tensor=make_tensor_proto(content), metadata=metadata)

    buckets = np.array([[0.0, 1, 5], [1, 2, 7]])
    values = [value("loss", np.float32(2), "scalars"), value("loss", np.float64(1e-300))]
    values += [value("w", buckets, "histograms"), value("w", buckets), value("x", 1.0, "hparams")]
    events = nt.debug.read_events(write("run", values))
    assert [point.value for point in events.scalars["loss"]] == [2, 1e-300]
    assert [(p.edges.tolist(), p.counts.tolist()) for p in events.histograms["w"]] == [
        ([0, 1, 2], [5, 7])
    ] * 2
    assert events.tags == ["loss", "w", "x"] and list(events.scalars) == ["loss"]


@given(st.floats(0, 1, exclude_max=True), st.booleans())
def test_a_cut_or_a_flipped_bit_loses_only_its_own_points(share, cut):
    path = write("run", curve(20))
    whole, content = nt.debug.read_events(path).scalars["loss"], bytearray(path.read_bytes())
    at = int(share * len(content))
    content[at] ^= 4
    path.write_bytes(content[:at] if cut else content)
    events = nt.debug.read_events(path)
    points = events.scalars.get("loss", [])
    if cut:
        assert points == whole[: len(points)] and abs(len(points) - 20 * share) <= 1.2
    else:
        assert len(points) == 19 and set(points) < set(whole) and events.damaged == [path]


@pytest.mark.parametrize(
    ("path", "message"), [("no", "not exist"), (".", "holds no"), ("a.txt", "not a Tensor")]
)
def test_what_is_no_event_file_is_refused(path, message):
    Path("a.txt").write_text("some words, and more of them")
    with pytest.raises(nt.errors.DataError, match=message):
        nt.debug.read_events(path)


def test_plot_draws_each_run_in_its_own_colour(capsys):
    write("_a $x^$", curve(50) + curve(5, "accuracy $\\bad$")), write("b", curve(80))
    assert main(["plot", "_a $x^$", "b", "--smooth=3", "--log", "-o", "out/c.png"]) == 0
    pixels = np.asarray(Image.open("out/c.png").convert("RGB"))[60:]
    for colour in ((31, 119, 180), (255, 127, 14)):
        assert (pixels == colour).all(-1).sum() > 100
    assert main(["plot", "b", "--tags", "los"]) == 2
    assert "Did you mean 'loss'" in capsys.readouterr().err


@pytest.mark.filterwarnings("error:Glyph")
def test_plot_says_once_which_characters_no_font_has(warnings_logged):
    write("\U00030000é", curve(5))  # A rare Chinese character, and one that every font has.
    assert main(["plot", "\U00030000é", "-o", "c.png"]) == 0
    assert len(warnings_logged()) <= 1 and "é" not in "".join(warnings_logged())


def test_board_serves_every_point_on_loopback():
    write("my,run:1/tb_logs", curve(3000))
    port, points = free_port(), []
    command = [sys.executable, "-m", "neutral_train", "board", "my,run:1", f"--port={port}"]
    address = f"http://127.0.0.1:{port}/data/plugin/scalars/scalars?run=my,run:1/tb_logs&tag=loss"
    opener, deadline = (
        urllib.request.build_opener(urllib.request.ProxyHandler({})),
        time.monotonic() + 90,
    )
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as board:
        while len(points) < 3000 and time.monotonic() < deadline and board.poll() is None:
            time.sleep(0.3)
            try:
                points = json.load(opener.open(address, timeout=10))
            except OSError:
                continue
        board.send_signal(signal.SIGTERM)
        said = board.communicate(timeout=30)[1]
    assert len(points) == 3000 and f"http://127.0.0.1:{port}" in said, said
