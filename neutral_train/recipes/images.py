"""Finds image files, and opens them as a viewer shows them."""

import unicodedata
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from io import BytesIO
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import ExifTags, Image

from neutral_train.data import recordio
from neutral_train.data.image_files import opened
from neutral_train.data.record_file import RecordFile
from neutral_train.errors import DataError
from neutral_train.utils.checks import BadArgument, check_int
from neutral_train.utils.limits import LONGEST_INPUT_SIDE

SUFFIXES = {f".{end}" for end in "bmp gif jfif jpeg jpg pgm png ppm tif tiff webp".split()}  # noqa: SIM905
AUTO = "auto"  # As a size: one that suits the data.
DRAWING_SUFFIX, CONFUSION_MATRIX = ".boxes.jpg", "confusion_matrix"  # Pictures of our own.
_SYSTEM_FILES = ("thumbs.db", "desktop.ini")
MOST_DECODED = 5000  # Beyond this only the images' headers are checked before training.
IMAGENET_MEAN, IMAGENET_STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
_TRANSPOSITIONS = {  # By EXIF orientation.
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}


@dataclass(frozen=True)
class PackedImage:
    """An image in a `.rec` file."""

    file: Path
    records: RecordFile
    index: int

    def __str__(self) -> str:
        return f"{self.file}, record {self.index}"

    def unpack(self) -> recordio.Labelled:
        if (labelled := recordio.unpack(self.records.record(self.index))) is None:
            raise DataError(
                f"{self} is not a label and an image, as im2rec --pack-label packs them."
            )
        return labelled

    def read_bytes(self) -> bytes:
        return self.unpack().content


Source = Path | PackedImage


def packed_in(file: Path) -> list[PackedImage]:
    records = RecordFile(file)
    return [PackedImage(file, records, index) for index in range(len(records))]


def plain_spaces(name: str) -> str:
    """A pasted name may hold spaces that only look plain. macOS spells accents in two parts."""
    spaced = (" " if unicodedata.category(each) == "Zs" else each for each in name)
    text = name if name.isascii() else "".join(spaced).replace("\u200b", "").replace("\ufeff", "")
    return unicodedata.normalize("NFC", text)


def clean_name(text: str) -> str:
    return plain_spaces(text).strip("\0").strip()


def _is_hidden(name: str) -> bool:
    return name.startswith(".") or name == "__MACOSX" or name.lower() in _SYSTEM_FILES


def check_sides(size: Any) -> tuple[int, int]:
    sides = size if isinstance(size, (list, tuple)) and len(size) == 2 else [size, size]
    if any(isinstance(side, (str, list)) for side in sides):
        raise BadArgument(f"size must be a number or [height, width], not {size!r}.", "size")
    height, width = check_int("size", sides[0], 1), check_int("size", sides[1], 1)
    if max(height, width) > LONGEST_INPUT_SIDE:
        raise BadArgument(f"size may be at most {LONGEST_INPUT_SIDE} a side, not {size!r}.", "size")
    return height, width


def visible_in(folder: Path) -> list[Path]:
    try:
        return sorted(path for path in folder.iterdir() if not _is_hidden(path.name))
    except OSError as error:
        raise DataError(f"Cannot list the folder {folder}: {error.strerror}.") from None


def files_under(folder: Path, visited: frozenset[Path] = frozenset()) -> Iterator[Path]:
    """Follow links, but not in circles. Leave out hidden files, runs and their drawings."""
    visited |= {folder.resolve()}
    for path in visible_in(folder):
        if not path.is_dir():
            if not path.name.endswith((DRAWING_SUFFIX, f"{CONFUSION_MATRIX}.png")):
                yield path
        elif path.resolve() not in visited and not (path / "metrics.jsonl").exists():
            yield from files_under(path, visited)


def images_under(folder: Path) -> list[Path]:
    return [path for path in files_under(folder) if path.suffix.lower() in SUFFIXES]


def _opened(source: Source) -> AbstractContextManager[Image.Image]:
    return opened(source if isinstance(source, Path) else BytesIO(source.read_bytes()), str(source))


def _orientation(image: Image.Image) -> int:
    """Cameras and editors store the tag in any of EXIF's types."""
    tag = image.getexif().get(ExifTags.Base.Orientation)
    tag = tag[0] if isinstance(tag, (bytes, tuple)) and tag else tag
    return next((n for n in _TRANSPOSITIONS if tag in (n, str(n))), 1)


def measure(source: Source, decode: bool) -> tuple[tuple[int, int], int]:
    """Return the upright height and width, and the EXIF orientation. `decode` finds damage."""
    with _opened(source) as image:
        (width, height), tag = image.size, _orientation(image)
        is_turned_already = image.format == "TIFF"  # Pillow gives a TIFF's upright size.
        if decode:
            image.draft("L", (8, 8))  # A JPEG then shows its damage at a fraction of the cost.
            image.load()
    return (width, height) if tag > 4 and not is_turned_already else (height, width), tag


def open_upright(source: Source, mode: str = "RGB") -> Image.Image:
    """Turn the image as its EXIF tag says, and put it on white."""
    with _opened(source) as image:
        image.load()  # That turns a TIFF, and takes its tag off.
        # `exif_transpose` would write the other tags again, and fail on any of an odd type.
        if (tag := _orientation(image)) != 1:
            image = image.transpose(_TRANSPOSITIONS[tag])
        if image.mode.startswith("I"):  # 16 bits, which `convert` would clip, not scale.
            image = Image.fromarray((np.asarray(image) / 257).clip(0, 255).astype(np.uint8))
        if image.mode == "F" and np.asarray(image).max() <= 1:
            image = Image.fromarray(np.asarray(image) * np.float32(255))
        if image.mode in ("RGBA", "LA", "PA") or "transparency" in image.info:
            white = Image.new("RGBA", image.size, "white")
            image = Image.alpha_composite(white, image.convert("RGBA"))
        return image.convert(mode)


def resized(image: Image.Image, size: Sequence[int]) -> NDArray[np.float32]:
    """Return (channels, height, width), from 0 to 255. Nothing is rounded, as in an ONNX file."""
    how = (size[1], size[0]), Image.Resampling.BILINEAR
    return np.array([plane.convert("F").resize(*how) for plane in image.split()], np.float32)
