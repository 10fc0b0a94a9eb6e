"""Boxes are rows of (left, top, right, bottom), in pixels of the upright image."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from neutral_train.recipes.images import Source, open_upright

Array = NDArray[Any]


@dataclass
class LabelledImage:
    source: Source | Image.Image
    size: tuple[int, int]  # Height and width.
    boxes: Array
    labels: Array
    difficult: Array  # Trained on, but neither a hit nor a miss when scored.
    crowd: Array  # Many objects in one box: scored like `difficult`, and not trained on.
    areas: Array  # COCO sorts objects into sizes by their masks' areas.

    def open(self) -> Image.Image:
        return self.source if isinstance(self.source, Image.Image) else open_upright(self.source)


@dataclass
class DetectionData:
    classes: list[str]
    train: Sequence[LabelledImage]
    val: Sequence[LabelledImage]
    origin: str
    split_names: tuple[str, str] = ("train", "val")
    category_ids: dict[str, Any] = field(default_factory=dict)  # COCO's own, by class.
    notes: dict[str, list[str]] = field(default_factory=dict)  # The files, by what was found.


class Detections(NamedTuple):
    """One image's, the best first."""

    boxes: Array
    scores: Array
    labels: Array

    def select(self, which: Array) -> "Detections":
        return Detections(*(values[which] for values in self))


def area(boxes: Array) -> Array:
    return np.asarray((boxes[:, 2:] - boxes[:, :2]).clip(0).prod(axis=1))


def intersection(first: Array, second: Array) -> Array:
    """Return the area that each pair shares, as a matrix."""
    starts = np.maximum(first[:, None, :2], second[None, :, :2])
    ends = np.minimum(first[:, None, 2:], second[None, :, 2:])
    return np.asarray((ends - starts).clip(0).prod(axis=2))


def iou(first: Array, second: Array) -> Array:
    """Return the intersection over union of every pair, as a matrix."""
    shared = intersection(first, second)
    return np.asarray(shared / np.maximum(area(first)[:, None] + area(second) - shared, 1e-12))


def clipped(boxes: Array, size: Sequence[int]) -> Array:
    return np.asarray(boxes.clip(0, [size[1], size[0]] * 2))
