"""Input that is too large, or odd, gets a refusal that names the cause, or is read rightly."""

import gzip
import struct
import zlib
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from neutral_train.config.yaml_file import read_document
from neutral_train.config.yaml_parser import parse_value
from neutral_train.errors import ConfigError, DataError, UsageError
from neutral_train.recipes.classification.idx import read_idx, read_idx_folder
from neutral_train.recipes.images import measure, open_upright
from support.labelled import image
from support.recipes import read_image_folder


@pytest.mark.filterwarnings("ignore::PIL.Image.DecompressionBombWarning")
@pytest.mark.parametrize("side", [13_000, 60_000])
def test_a_huge_image_is_refused_by_its_header(side):
    Image.new("RGBA", (1, 1)).save("a.png")
    content = bytearray(Path("a.png").read_bytes())
    content[16:24] = struct.pack(">II", side, side)
    content[29:33] = struct.pack(">I", zlib.crc32(content[12:29]))
    Path("a.png").write_bytes(content)
    with pytest.raises(DataError, match=r"a\.png has over 128 million pixels"):
        open_upright(Path("a.png"))


def test_a_huge_size():
    with pytest.raises(UsageError, match="at most 4096 a side"):
        read_image_folder(".", size=100_000)


@pytest.mark.parametrize(
    ("shape", "words"), [((2**20, 64, 64), "too large"), ((2, 2, 2), "more bytes")]
)
def test_an_idx_file_is_not_unpacked_past_its_header_or_the_limit(shape, words):
    whole = gzip.compress(struct.pack(">HBB3I", 0, 8, 3, *shape) + bytes(2**22))
    Path("a.gz").write_bytes(whole[:-100])  # Reading to its end would give another error.
    with pytest.raises(DataError, match=words):
        read_idx(Path("a.gz"))


def test_a_huge_label():
    Path("a-images-idx3").write_bytes(struct.pack(">HBB3I", 0, 8, 3, 2, 4, 4) + bytes(32))
    Path("a-labels-idx1").write_bytes(struct.pack(">HBBI2i", 0, 12, 1, 2, 0, 2**31 - 1))
    with pytest.raises(DataError, match="reach 2147483647, and the limit is 100000"):
        read_idx_folder(".")


ALIASES = ", ".join(f"&a{n + 1} [{', '.join([f'*a{n}'] * 9)}]" for n in range(12))


@pytest.mark.parametrize(
    ("value", "words"),
    [
        ("[" * 5000 + "]" * 5000, "nested over 50 levels"),
        ("{a: " * 60 + "1" + "}" * 60, "nested over 50 levels"),
        (f"[&a0 x, {ALIASES}]", "with its aliases it has over 100000 values"),
        ("&a [*a]", "an alias repeats itself"),
    ],
    ids=["5000", "60", "aliases", "cycle"],
)
def test_yaml_that_is_too_deep_or_too_wide(value, words):
    Path("a.yaml").write_text(f"key: {value}")
    with pytest.raises(ConfigError, match=f"a.yaml.*{words}"):
        read_document("a.yaml")
    with pytest.raises(ConfigError, match=f"An override.*{words}"):
        parse_value(value)


def test_a_huge_config():
    Path("a.yaml").write_text("a: 1\n" * 2**18)
    with pytest.raises(ConfigError, match="over 1 MB"):
        read_document("a.yaml")


def entry(tag, kind, count, value):
    return struct.pack("<HHI", tag, kind, count) + value.ljust(4, b"\0")


@pytest.mark.parametrize(
    "entries",
    [
        [entry(0x0112, 3, 1, b"\6"), entry(0x011A, 2, 3, b"72")],  # A resolution as text.
        [entry(0x010F, 11, 1, struct.pack("<f", 1.5)), entry(0x0112, 3, 1, b"\6")],
        [entry(0x0112, 3, 1, b"\6"), entry(0x0128, 4, 1, b"\xff\xff\xff")],
        [entry(0x0112, 1, 1, b"\6")],
        [entry(0x0112, 2, 2, b"6")],
    ],
)
def test_exif_tags_of_unexpected_types(entries):
    image("a.jpg", orientation=6)
    table = struct.pack("<H", len(entries)) + b"".join(entries) + bytes(4)
    Image.open("a.jpg").save("b.jpg", exif=b"Exif\0\0II*\0\x08\0\0\0" + table)
    assert measure(Path("b.jpg"), True) == ((40, 60), 6)
    assert np.asarray(open_upright(Path("b.jpg")))[7:23, 12:28].min() > 200


@pytest.mark.parametrize("extra", [["train", "test"], ["test/cat"]])
def test_splits_beside_class_folders(extra):
    for folder in ("cat", "dog", *extra):
        image(f"d/{folder}/a.jpg")
    with pytest.raises(DataError, match=r"test would be taken for a class.*train/CLASS/IMAGE"):
        read_image_folder("d")


def test_class_folders_whose_names_only_look_different_are_one():
    for folder in ("red cell", "red\u00a0cell", "white"):
        image(f"d/{folder}/a.jpg")
    train = read_image_folder("d", holdout=0).train
    assert (train.classes, len(train)) == (["red cell", "white"], 3)


def test_large_images_are_read_as_needed_and_a_bad_one_shows_at_once():
    for n in range(4):
        image(f"d/{n % 2}/{n}.jpg")
    train = read_image_folder("d", size=2048, holdout=0).train
    Image.new("RGB", (8, 8), "white").save("d/0/0.jpg")
    assert train[0][0].min() == 1
    Path("d/1/3.jpg").write_bytes(Path("d/1/3.jpg").read_bytes()[:-200])
    with pytest.raises(DataError, match=r"Cannot read the image d/1/3\.jpg"):
        read_image_folder("d", size=2048, holdout=0)
