"""Folders of images, one subfolder for each class."""

import logging
import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from neutral_train.errors import DataError
from neutral_train.recipes.classification.labelled_data import LabelledData, split_each_class
from neutral_train.recipes.holdout import copies_among, fingerprint, held_out_by_name
from neutral_train.recipes.images import (
    MOST_DECODED,
    SUFFIXES,
    check_sides,
    files_under,
    measure,
    open_upright,
    plain_spaces,
    visible_in,
)
from neutral_train.utils.checks import BadArgument, check_number, listing
from neutral_train.utils.text import printable

_log = logging.getLogger("neutral_train")

_TRAIN_NAMES = ("train", "training")
_HELD_OUT_NAMES = ("val", "valid", "validation", "test", "testing")
_MOST_BYTES_IN_MEMORY = 2**25
_UNREADABLE_IMAGES = (".avif", ".dcm", ".dng", ".heic", ".heif", ".jp2", ".jxl", ".svg")

Sample = tuple[Path, int]


def read_image(path: Path, size: tuple[int, int], channels: int) -> NDArray[np.uint8]:
    """Return (channels, height, width) pixels as a viewer shows them: upright, on white."""
    image = open_upright(path, "RGB" if channels == 3 else "L")
    pixels = np.asarray(image.resize(size[::-1], Image.Resampling.BILINEAR))
    return pixels.reshape(*size, channels).transpose(2, 0, 1)


class ImageFiles:
    """Reads images as they are needed, unless all are small enough to keep. Bad ones show now."""

    def __init__(
        self, samples: Sequence[Sample], classes: list[str], size: tuple[int, int], channels: int
    ) -> None:
        self.classes = classes
        self._samples, self._size, self._channels = samples, size, channels
        self._decoded = None
        if len(samples) * math.prod(size) * channels <= _MOST_BYTES_IN_MEMORY:
            self._decoded = [read_image(path, size, channels) for path, _ in samples]
        for path, _ in samples if self._decoded is None else ():
            measure(path, decode=len(samples) <= MOST_DECODED)

    def __len__(self) -> int:
        return len(self._samples)

    def __getitem__(self, index: int) -> tuple[NDArray[np.float32], int]:
        path, label = self._samples[index]
        if self._decoded is None:
            pixels = read_image(path, self._size, self._channels)
        else:
            pixels = self._decoded[index]
        return pixels.astype(np.float32) / np.float32(255), label


def read_image_folder(
    root: str, size: Any = 32, channels: int = 3, holdout: float = 0.2, *, by_name: bool = True
) -> LabelledData:
    """Read `root/CLASS/*`, or `root/train/CLASS/*` with `root/val/CLASS/*`."""
    height, width = check_sides(size)
    if channels not in (1, 3):
        raise BadArgument(f"channels must be 1 (grey) or 3 (colour), not {channels!r}.", "channels")
    holdout = check_number("holdout", holdout, below=1)
    if not Path(root).is_dir():
        raise BadArgument(f"{root} is not a folder.", "root")
    train_folder, val_folder = _find_splits(Path(root))
    by_class = _list_classes(train_folder)
    if len(by_class) < 2:
        raise DataError(
            f"{train_folder} needs a subfolder of images for each class, and at least two. "
            f"Found: {listing(by_class) or 'none'}."
        )
    labels = {name: label for label, name in enumerate(by_class)}
    train = [(path, labels[name]) for name, paths in by_class.items() for path in paths]
    if val_folder is None:
        train, val = _hold_out(train, train_folder, holdout, by_name)
    else:
        held_out = _list_classes(val_folder)
        if unknown := [name for name in held_out if name not in labels]:
            raise DataError(
                f"{val_folder} has classes that {train_folder} lacks: {listing(unknown)}."
            )
        val = [(path, labels[name]) for name, paths in held_out.items() for path in paths]
    parts = (train, _without_copies(val, train))
    datasets = (ImageFiles(part, list(labels), (height, width), int(channels)) for part in parts)
    return LabelledData(next(datasets), next(datasets), len(labels))


def _hold_out(
    samples: list[Sample], folder: Path, holdout: float, by_name: bool
) -> tuple[list[Sample], list[Sample]]:
    if by_name:  # Without the class's folder, so that an image keeps its side when relabelled.
        names = [Path(*path.relative_to(folder).parts[1:]) for path, _ in samples]
        held = held_out_by_name(names, [[label] for _, label in samples], holdout)
    else:
        held = set(split_each_class(np.array([label for _, label in samples]), holdout)[1].tolist())
    train = [sample for index, sample in enumerate(samples) if index not in held]
    return train, [samples[index] for index in sorted(held)]


def _without_copies(val: list[Sample], train: list[Sample]) -> list[Sample]:
    copies = copies_among([path for path, _ in val], [path for path, _ in train])
    if not copies:
        return val
    names = printable(listing(sorted(map(str, copies))))
    if len(copies) == len(val):
        if 2 * len({fingerprint(path) for path, _ in train}) <= len(train):
            return val  # Made-up data, in which a few pictures are all that there is.
        raise DataError(
            f"Every held-out image is a copy of a training image, so a score would be too high: "
            f"{names}. Remove the copies from one side."
        )
    _log.warning("Left out of the score, as copies of training images: %s.", names)
    return [sample for sample in val if sample[0] not in copies]


def _subfolders(folder: Path) -> list[Path]:
    return [path for path in visible_in(folder) if path.is_dir()]


def _find_splits(root: Path) -> tuple[Path, Path | None]:
    folders = {path.name.lower(): path for path in _subfolders(root)}
    train = next((folders[name] for name in _TRAIN_NAMES if name in folders), None)
    if train is None or not _subfolders(train):  # "train" may also be a class, beside "car".
        _refuse_splits_among_classes(root, folders)
        return root, None
    held_out = (folders[name] for name in _HELD_OUT_NAMES if name in folders)
    return train, next((folder for folder in held_out if _subfolders(folder)), None)


def _refuse_splits_among_classes(root: Path, folders: dict[str, Path]) -> None:
    splits = [folders[name] for name in (*_TRAIN_NAMES, *_HELD_OUT_NAMES) if name in folders]
    holds_classes = (each.name.lower() in folders for s in splits for each in _subfolders(s))
    if len(splits) > 1 or any(holds_classes):
        raise DataError(
            f"In {root}, {listing([each.name for each in splits])} would be taken for a class. "
            "The layout is either CLASS/IMAGE, or train/CLASS/IMAGE with val/CLASS/IMAGE. Move "
            "the images into one of those, or rename a class that is really called so."
        )


def _list_classes(folder: Path) -> dict[str, list[Path]]:
    by_class, passed_over = dict[str, list[Path]](), []
    for class_folder in _subfolders(folder):
        files = list(files_under(class_folder))
        passed_over += [path for path in files if path.suffix.lower() not in SUFFIXES]
        if images := [path for path in files if path.suffix.lower() in SUFFIXES]:
            by_class.setdefault(plain_spaces(class_folder.name), []).extend(images)
        elif other := [path for path in files if path.suffix.lower() in _UNREADABLE_IMAGES]:
            raise DataError(
                f"The class in {class_folder} would be lost: {other[0].suffix} images are not "
                "read. Convert them to JPEG or PNG."
            )
        else:
            passed_over.append(class_folder)
    passed_over += [path for path in visible_in(folder) if path.suffix.lower() in SUFFIXES]
    if passed_over:
        names = listing([str(path.relative_to(folder)) for path in passed_over])
        _log.warning("Not used, as no image in a class folder of %s: %s.", folder, names)
    return dict(sorted(by_class.items()))
