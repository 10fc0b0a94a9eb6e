"""Folders of IDX files, the format of MNIST and its relatives."""

import gzip
import math
import re
import zlib
from io import BufferedIOBase
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from neutral_train.data import ArrayDataset
from neutral_train.errors import DataError
from neutral_train.recipes.classification.labelled_data import LabelledData, split_each_class
from neutral_train.utils.checks import BadArgument, check_number, listing
from neutral_train.utils.limits import MOST_UNPACKED_BYTES

_TYPES = {0x08: ">u1", 0x09: ">i1", 0x0B: ">i2", 0x0C: ">i4", 0x0D: ">f4", 0x0E: ">f8"}
_HELD_OUT = re.compile(r"t10k|test|(?<![a-z])val")

Pair = tuple[NDArray[Any], NDArray[Any]]


def read_idx(path: Path) -> NDArray[Any]:
    try:
        with path.open("rb") as file:
            is_packed = file.peek(2)[:2] == b"\x1f\x8b"  # Browsers unpack it and keep its name.
            return _read_array(gzip.GzipFile(fileobj=file) if is_packed else file, path)
    except (OSError, EOFError, zlib.error) as error:
        raise DataError(f"Cannot read {path}: {error}. Fetch the file again.") from None


def _read_array(file: BufferedIOBase, path: Path) -> NDArray[Any]:
    """No more is unpacked than the header promises."""
    head = file.read(4)
    rank = head[3] if len(head) > 3 else 0
    head += file.read(4 * rank)
    if not rank or head[:2] != b"\0\0" or head[2] not in _TYPES or len(head) < 4 + 4 * rank:
        raise DataError(f"{path} is not an IDX file: it starts with {head[:8]!r}.")
    dtype, shape = np.dtype(_TYPES[head[2]]), np.frombuffer(head, ">u4", rank, 4).tolist()
    promised = f"its header, with shape {tuple(shape)}, promises"
    if (size := math.prod(shape) * dtype.itemsize) > MOST_UNPACKED_BYTES:
        raise DataError(
            f"{path} is too large: {promised} {size} bytes, and the limit is "
            f"{MOST_UNPACKED_BYTES // 2**30} GB. Use a folder of images, or a dataset of your own."
        )
    if len(content := file.read(size + 1)) != size:
        found = "more" if len(content) > size else len(head) + len(content)
        raise DataError(
            f"{path} has {found} bytes, but {promised} {len(head) + size}. Fetch the file again."
        )
    return np.frombuffer(content, dtype).reshape(shape)


def read_idx_folder(root: str, holdout: float = 0.2) -> LabelledData:
    """Use a training and a test pair of files, or hold out the end of a single pair."""
    holdout = check_number("holdout", holdout, below=1)
    pairs = _find_pairs(Path(root))
    held_out = [name for name in pairs if _HELD_OUT.search(name)]
    split = held_out[0] if len(pairs) == 2 and held_out else "held out"
    if len(pairs) == 1:
        train, val = _hold_out(_read_pair(*pairs.popitem()[1]), holdout)
    elif len(pairs) == 2 and len(held_out) == 1:
        val = _read_pair(*pairs.pop(held_out[0]))
        train = _read_pair(*pairs.popitem()[1])
    else:
        raise DataError(
            f"{root} holds several sets of IDX files: {listing(pairs)}. Keep one set, or one for "
            "training and one named test, val or t10k."
        )
    if train[0].shape[1:] != val[0].shape[1:]:
        shapes = f"{train[0].shape[1:]} and {val[0].shape[1:]}"
        raise DataError(f"The training and test images in {root} differ in shape: {shapes}.")
    images = train[0]
    is_pixels = images.ndim == 4 and 0 <= images.min(initial=0) <= images.max(initial=0) <= 1
    num_classes = 1 + int(max(train[1].max(initial=0), val[1].max(initial=0)))
    return LabelledData(ArrayDataset(*train), ArrayDataset(*val), num_classes, split, is_pixels)


def is_idx_file(path: Path, kind: str = "images") -> bool:
    name = path.name.lower()
    return kind in name and "idx" in name and not name.startswith(".") and path.is_file()


def _find_pairs(root: Path) -> dict[str, tuple[Path, Path]]:
    if not root.is_dir():
        raise BadArgument(f"{root} is not a folder. Give the folder with the IDX files.", "root")
    found: dict[str, dict[str, Path]] = {"images": {}, "labels": {}}
    for path in sorted(root.rglob("*")):
        name = path.name.lower()
        for kind, files in found.items():
            if is_idx_file(path, kind):
                first = files.setdefault(name.partition(kind)[0].strip("-_."), path)
                # Of a packed and an unpacked copy, either will do.
                if first != path and not np.array_equal(read_idx(first), read_idx(path)):
                    raise DataError(
                        f"{first} and {path} are named alike, but differ. Give the folder of one "
                        "data set, whose files start with names such as train and test."
                    )
    images, labels = found.values()
    if not images:
        raise BadArgument(f"{root} has no file named like train-images-idx3-ubyte.gz.", "root")
    for prefix in images.keys() ^ labels.keys():
        alone, lacking = (images, "labels") if prefix in images else (labels, "images")
        raise DataError(f"{alone[prefix]} has no matching {lacking} file.")
    return {prefix: (path, labels[prefix]) for prefix, path in images.items()}


def _read_pair(images_path: Path, labels_path: Path) -> Pair:
    images, labels = read_idx(images_path), read_idx(labels_path)
    if labels.ndim != 1 or labels.dtype.kind == "f" or (labels < 0).any():
        raise DataError(f"{labels_path} must hold one class number, from 0 up, for each image.")
    if images.ndim < 2 or len(images) != len(labels):
        raise DataError(
            f"{images_path} has shape {images.shape}, but {labels_path} has {len(labels)} labels."
        )
    if images.ndim == 3:
        images = images[:, None]
    elif images.ndim == 4 and images.shape[3] in (1, 3):
        images = images.transpose(0, 3, 1, 2)
    scale = np.float32(255 if images.dtype == np.uint8 else 1)
    return images.astype(np.float32) / scale, labels.astype(np.int64)


def _hold_out(pair: Pair, holdout: float) -> tuple[Pair, Pair]:
    images, labels = pair
    train, val = np.split(np.arange(len(labels)), [round(len(labels) * (1 - holdout))])
    # Grouped by class, in any order, so the end is no fair sample.
    if np.count_nonzero(np.diff(labels)) < len(np.unique(labels)):
        train, val = split_each_class(labels, holdout)
    return (images[train], labels[train]), (images[val], labels[val])
