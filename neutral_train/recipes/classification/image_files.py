"""From lists of labelled image files to the two datasets of a run."""

import logging
import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from itertools import chain
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from neutral_train.errors import DataError
from neutral_train.recipes.class_lists import check_classes
from neutral_train.recipes.classification.labelled_data import LabelledData, split_each_class
from neutral_train.recipes.holdout import fingerprint, held_out_by_name
from neutral_train.recipes.images import (
    AUTO,
    MOST_DECODED,
    Source,
    check_sides,
    measure,
    open_upright,
)
from neutral_train.utils.checks import BadArgument, check_choice, check_number, listing
from neutral_train.utils.text import printable

_log = logging.getLogger("neutral_train")

TRAIN_NAMES = ("train", "training")
HELD_OUT_NAMES = ("val", "valid", "validation", "test", "testing")  # The first found is taken.
_MOST_BYTES_IN_MEMORY = 2**25
_AUTOMATIC_SIDES, _SIDE_STEP = (64, 224), 32  # The longer side's range, and a ResNet's stride.
_MOST_MEASURED = 200


class Sample(NamedTuple):
    source: Source
    class_name: str
    name: Path  # Decides whether it is held out. Without the class, so that relabelling does not.


@dataclass
class Listing:
    """What a reader has found."""

    classes: list[str]
    train: list[Sample]
    held_out: Mapping[str, list[Sample]]  # By the split's name.


@dataclass
class ImageSettings:
    root: str
    size: Any = 32
    channels: int = 3
    holdout: float = 0.2
    val: str | None = None
    classes: Sequence[str] | None = None

    def __post_init__(self) -> None:
        self.size = self.size if self.size == AUTO else check_sides(self.size)
        self.channels = check_channels(self.channels)
        self.holdout = check_number("holdout", self.holdout, below=1)
        self.classes = None if self.classes is None else check_classes(self.classes)
        if not Path(self.root).is_dir():
            raise BadArgument(f"{self.root} is not a folder.", "root")


def check_channels(channels: Any) -> int:
    if channels not in (1, 3):
        raise BadArgument(f"channels must be 1 (grey) or 3 (colour), not {channels!r}.", "channels")
    return int(channels)


def read_image(path: Source, size: tuple[int, int], channels: int) -> NDArray[np.uint8]:
    """Return (channels, height, width) pixels as a viewer shows them: upright, on white."""
    image = open_upright(path, "RGB" if channels == 3 else "L")
    pixels = np.asarray(image.resize(size[::-1], Image.Resampling.BILINEAR))
    return pixels.reshape(*size, channels).transpose(2, 0, 1)


class ImageFiles:
    """Reads images as they are needed, unless all are small enough to keep. Bad ones show now."""

    def __init__(
        self,
        samples: Sequence[tuple[Source, int]],
        classes: list[str],
        size: tuple[int, int],
        channels: int,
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


def datasets_of(
    found: Listing,
    settings: ImageSettings,
    by_name: bool = True,
    trained_on: Collection[int] | None = None,
) -> LabelledData:
    """A saved model gives `trained_on`. Then only `val` counts: with no holdout, all the images."""
    only_scores = trained_on is not None
    classes = list(settings.classes or found.classes)
    labels = {name: label for label, name in enumerate(classes)}
    split = settings.val or next((n for n in HELD_OUT_NAMES if n in found.held_out), None)
    if split is not None:
        splits = {**found.held_out, "all": [*found.train, *chain(*found.held_out.values())]}
        train, val = found.train, splits[check_choice("val", split, splits)]
    elif only_scores and not settings.holdout:
        train, val, split = [], found.train, "all"
    else:
        train, val = _hold_out(found.train, settings.holdout, by_name)
    used = val if only_scores else [*train, *val]
    if unknown := sorted({each.class_name for each in used} - labels.keys()):
        side = "the model's list" if settings.classes else "the training split"
        raise DataError(f"{settings.root} has classes that {side} lacks: {listing(unknown)}.")
    if trained_on is None:
        trained_on = {fingerprint(each.source) for each in train}
    marks = {each: fingerprint(each.source) for each in val}
    copies = {each for each, mark in marks.items() if mark in trained_on}
    val = _without_copies(val, copies, needs_some=only_scores or split is not None)
    size = _size_for(used) if settings.size == AUTO else settings.size
    train_files, val_files = (
        ImageFiles(
            [(s.source, labels[s.class_name]) for s in part], classes, size, settings.channels
        )
        for part in (val[:1] if only_scores else train, val)
    )
    sides = trained_on, {marks[each] for each in val}
    return LabelledData(train_files, val_files, len(classes), split or "held out", True, *sides)


def _hold_out(
    samples: list[Sample], holdout: float, by_name: bool
) -> tuple[list[Sample], list[Sample]]:
    classes = [each.class_name for each in samples]
    if by_name:
        held = held_out_by_name([each.name for each in samples], [[c] for c in classes], holdout)
    else:
        held = set(split_each_class(np.array(classes), holdout)[1].tolist())
    train = [sample for index, sample in enumerate(samples) if index not in held]
    return train, [samples[index] for index in sorted(held)]


def _without_copies(val: list[Sample], copies: set[Sample], needs_some: bool) -> list[Sample]:
    if not copies:
        return val
    names = printable(listing(sorted(str(each.source) for each in copies)))
    if len(copies) < len(val):
        _log.warning("Left out of the score, as copies of training images: %s.", names)
    elif needs_some:
        raise DataError(
            f"Every held-out image is a copy of a training image, so a score would be too high: "
            f"{names}. Remove the copies from one side."
        )
    else:
        _log.warning("Every held-out image is a copy of a training image: the run is not scored.")
    return [each for each in val if each not in copies]


def _size_for(samples: Sequence[Sample]) -> tuple[int, int]:
    """The images' usual size, within what a CPU trains on in minutes."""
    some = samples[:: math.ceil(len(samples) / _MOST_MEASURED)]
    usual = np.median([measure(each.source, decode=False)[0] for each in some], axis=0)
    scaled = usual * np.clip(usual.max(), *_AUTOMATIC_SIDES) / usual.max()
    height, width = (np.round(scaled / _SIDE_STEP).clip(1) * _SIDE_STEP).astype(int).tolist()
    return height, width
