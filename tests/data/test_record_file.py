"""Against MXNet's own writer and reader."""

import io
import pickle
import struct
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

import neutral_train as nt
from neutral_train.errors import DataError
from support import run_python

pytestmark = pytest.mark.needs("mxnet")
MAGIC = struct.pack("<I", 0xCED7230A)
WITH_AND_WITHOUT_INDEX = pytest.mark.parametrize("has_index", [True, False])


def write(records, has_index=True):
    """`records` maps keys to bytes. Returns their offsets."""
    from mxnet import recordio

    writer = recordio.MXIndexedRecordIO("a.idx", "a.rec", "w")
    for key, record in records.items():
        writer.write_idx(key, record)
    writer.close()
    if not has_index:
        Path("a.idx").unlink()
    return list(writer.idx.values())


def packed(label, content):
    from mxnet import recordio

    return recordio.pack(recordio.IRHeader(0, label, 0, 0), content)


def encoded(seed, kind="PNG", shape=(6, 5, 3), dtype=np.uint8, **options):
    pixels = np.random.RandomState(seed).randint(0, np.iinfo(dtype).max, shape).astype(dtype)
    Image.fromarray(pixels).save(file := io.BytesIO(), kind, **options)
    return file.getvalue()


@WITH_AND_WITHOUT_INDEX
def test_samples_equal_gluons(has_index):
    from mxnet.gluon.data.vision import ImageRecordDataset

    (turned := Image.Exif())[0x0112] = 6
    images = [encoded(0), encoded(1, shape=(4, 7)), encoded(2, shape=(3, 3, 4))]
    images += [encoded(3, shape=(3, 4), dtype=np.uint16), encoded(4, "JPEG", (8, 16), exif=turned)]
    splits_the_record = np.frombuffer(2 * MAGIC, "<f4")
    labels = [3, 0.5, [1, 2, 3], [7], splits_the_record]
    write({9 - n: packed(*pair) for n, pair in enumerate(zip(labels, images, strict=True))})
    gluons = ImageRecordDataset("a.rec")
    expected = [gluons[n] for n in range(len(gluons))]
    if not has_index:
        Path("a.idx").unlink()
    for (image, label), (their_image, their_label) in zip(
        nt.data.RecordFile("a.rec"), expected, strict=True
    ):
        np.testing.assert_allclose(image, their_image.asnumpy(), atol=1)
        np.testing.assert_array_equal(label, np.float32(their_label), strict=True)


@given(
    st.lists(st.lists(st.binary(max_size=5) | st.just(MAGIC)).map(b"".join), min_size=1),
    st.booleans(),
)
def test_any_bytes_come_back(records, has_index):
    write(dict(enumerate(records)), has_index)
    file = nt.data.RecordFile("a.rec")
    assert [file.record(n) for n in range(len(file))] == records


@WITH_AND_WITHOUT_INDEX
@pytest.mark.parametrize("has_vectors", [False, True])
def test_insightfaces_tables_are_no_samples(has_index, has_vectors):
    labels = [[who, 1] if has_vectors else who for who in (0, 0, 1)]
    images = {n: packed(label, encoded(n)) for n, label in enumerate(labels, 1)}
    tables = {0: [4, 6], 4: [1, 3], 5: [3, 4]}
    write(images | {key: packed(span, b"") for key, span in tables.items()}, has_index)
    pixels, identities = next(iter(nt.data.Loader(nt.data.RecordFile("a.rec"), 9)))
    assert (identities.tolist(), identities.dtype, len(pixels)) == ([0, 0, 1], np.int64, 3)


@WITH_AND_WITHOUT_INDEX
def test_a_cut_at_any_byte_is_found_on_opening(has_index):
    offsets = write({0: b"abcd", 1: b"abcd" + MAGIC + b"efgh", 2: b"12345678"}, has_index)
    whole = Path("a.rec").read_bytes()
    for size in range(1, len(whole)):
        Path("a.rec").write_bytes(whole[:size])
        if has_index or size not in offsets:
            with pytest.raises(DataError, match=r"a.rec is damaged at byte \d+: .*cut short"):
                nt.data.RecordFile("a.rec")


@pytest.mark.parametrize(
    ("at", "message"),
    [(0, "should start there"), (9, "not a label"), (33, "Cannot read the image")],
)
def test_a_damaged_record_is_named_by_its_offset(at, message):
    offset = write({n: packed(n, encoded(n)) for n in range(3)})[1]
    content = bytearray(Path("a.rec").read_bytes())
    content[offset + at] ^= 0x10
    Path("a.rec").write_bytes(content)
    file = nt.data.RecordFile("a.rec")
    with pytest.raises(DataError, match=message) as caught:
        file[1]
    assert f"at byte {offset}" in str(caught.value) and file[2][1] == 2


@pytest.mark.parametrize(
    ("index", "message"),
    [
        ("0\t0\n", "ends at byte 12"),
        ("", "ends at byte 0"),
        ("0\t0\n1", "keys and offsets"),
        ("0\t4", "byte 4"),
    ],
)
def test_an_index_that_does_not_fit_is_refused(index, message):
    write({0: b"abcd", 1: b"efgh"})
    Path("a.idx").write_text(index)
    with pytest.raises(DataError, match=message):
        nt.data.RecordFile("a.rec")


def flattened(image, label):
    return image.reshape(-1)[:4] / 255, int(label)


def test_it_trains_with_workers_pickles_and_needs_no_framework(trainer_for):
    write({n: packed(n % 2, encoded(n)) for n in range(8)})
    file = pickle.loads(pickle.dumps(nt.data.RecordFile("a.rec", transform=flattened)))
    loader = nt.data.Loader(file, 4, shuffle=True, workers=1)
    (trainer := trainer_for(loader=loader, loss_fn="cross_entropy")).train()
    assert trainer.cur_iter == 3
    code = """
        import sys, neutral_train as nt
        print(nt.data.RecordFile("a.rec")[7][1], {"mxnet", "torch"} & sys.modules.keys())
    """
    assert run_python(code) == "1.0 set()\n"
