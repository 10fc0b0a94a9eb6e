"""Finds image files, and opens them as a viewer shows them."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image, ImageOps

from neutral_train.data.image_files import opened as opened
from neutral_train.errors import DataError
from neutral_train.utils.checks import BadArgument, check_int

SUFFIXES = {f".{end}" for end in "bmp gif jfif jpeg jpg pgm png ppm tif tiff webp".split()}  # noqa: SIM905
DRAWING_SUFFIX = ".boxes.jpg"
_SYSTEM_FILES = ("thumbs.db", "desktop.ini")


def _is_hidden(name: str) -> bool:
    return name.startswith(".") or name == "__MACOSX" or name.lower() in _SYSTEM_FILES


def check_sides(size: Any) -> tuple[int, int]:
    sides = size if isinstance(size, (list, tuple)) and len(size) == 2 else [size, size]
    if any(isinstance(side, (str, list)) for side in sides):
        raise BadArgument(f"size must be a number or [height, width], not {size!r}.", "size")
    return check_int("size", sides[0], 1), check_int("size", sides[1], 1)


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
            if not path.name.endswith(DRAWING_SUFFIX):
                yield path
        elif path.resolve() not in visited and not (path / "metrics.jsonl").exists():
            yield from files_under(path, visited)


def images_under(folder: Path) -> list[Path]:
    return [path for path in files_under(folder) if path.suffix.lower() in SUFFIXES]


def open_upright(path: Path, mode: str = "RGB") -> Image.Image:
    """Turn the image as its EXIF tag says, and put it on white."""
    with opened(path) as stored:
        image = ImageOps.exif_transpose(stored)
        if image.mode.startswith("I"):  # 16 bits, which `convert` would clip, not scale.
            image = Image.fromarray((np.asarray(image) / 257).clip(0, 255).astype(np.uint8))
        if image.mode == "F" and np.asarray(image).max() <= 1:
            image = Image.fromarray(np.asarray(image) * np.float32(255))
        if image.mode in ("RGBA", "LA", "PA") or "transparency" in image.info:
            white = Image.new("RGBA", image.size, "white")
            image = Image.alpha_composite(white, image.convert("RGBA"))
        return image.convert(mode)
