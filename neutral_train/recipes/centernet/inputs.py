"""Fits an image to the network's input, with or without augmentation."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from PIL import Image

from neutral_train.recipes.augmentation import Augmentation
from neutral_train.recipes.centernet.boxes import Array, LabelledImage, area, clipped
from neutral_train.recipes.images import IMAGENET_MEAN, IMAGENET_STD, check_sides, resized
from neutral_train.utils.checks import BadArgument, check_int

MEAN, DEVIATION = (
    np.array(each, np.float32)[:, None, None] * 255 for each in (IMAGENET_MEAN, IMAGENET_STD)
)
_GREY = (124, 116, 104)
PADDING = np.array(_GREY, np.float32)[:, None, None]
_SMALL_OBJECT = 36  # The side, in pixels of the input, that `small_side` should come to.
_AUTOMATIC_SIDES = (256, 512)  # The longer side's range.
BACKBONE_STRIDE = 32
LEAST_VISIBLE = 0.25  # Of a box that the crop cuts.


def check_size(size: Any) -> tuple[int, int]:
    height, width = check_sides(size)
    if height % BACKBONE_STRIDE or width % BACKBONE_STRIDE:
        near = [math.ceil(side / BACKBONE_STRIDE) * BACKBONE_STRIDE for side in (height, width)]
        raise BadArgument(f"size must be in multiples of {BACKBONE_STRIDE}: try {near}.", "size")
    return height, width


@dataclass(frozen=True)
class Letterbox:
    """Scales an image of the `original` size to `height` and `width`, and pads it to `size`."""

    original: tuple[int, int]
    size: tuple[int, int]
    height: int
    width: int
    top: int
    left: int

    @classmethod
    def fit(
        cls,
        original: tuple[int, int],
        size: tuple[int, int],
        zoom: float = 1.0,
        shift: Sequence[float] = (0.0, 0.0),
    ) -> "Letterbox":
        """Centre the image in `size`, in its own proportions. `shift` is a share of `size`."""
        scale = zoom * min(size[0] / original[0], size[1] / original[1])
        height, width = (max(1, round(side * scale)) for side in original)
        top = round((size[0] - height) / 2 + shift[0] * size[0])
        left = round((size[1] - width) / 2 + shift[1] * size[1])
        return cls(original, size, height, width, top, left)

    @property
    def _scales(self) -> list[float]:
        return [self.width / self.original[1], self.height / self.original[0]] * 2

    def to_input(self, boxes: Array) -> Array:
        return np.asarray(boxes * self._scales + [self.left, self.top] * 2)

    def to_original(self, boxes: Array) -> Array:
        return clipped((boxes - np.array([self.left, self.top] * 2)) / self._scales, self.original)

    def apply(self, image: Image.Image) -> Image.Image:
        canvas = Image.new("RGB", self.size[::-1], _GREY)
        scaled = image.resize((self.width, self.height), Image.Resampling.BILINEAR, reducing_gap=3)
        canvas.paste(scaled, (self.left, self.top))
        return canvas

    def pixels(self, image: Image.Image) -> Array:
        """Return (3, height, width) floats from 0 to 255. The image must lie inside."""
        canvas = np.broadcast_to(PADDING, (3, *self.size)).copy()
        inside = canvas[:, self.top : self.top + self.height, self.left : self.left + self.width]
        inside[:] = resized(image, (self.height, self.width))
        return canvas


def normalised(pixels: Array) -> Array:
    return np.asarray((pixels - MEAN) / DEVIATION)


def box_sizes(images: Sequence[LabelledImage], size: tuple[int, int]) -> Array:
    """Return the width and height of every box, in pixels of the input."""
    boxes = [Letterbox.fit(each.size, size).to_input(each.boxes) for each in images]
    joined = np.concatenate([np.zeros((0, 4)), *boxes])
    return np.asarray(joined[:, 2:] - joined[:, :2])


def small_side(sides: Array) -> float:
    """The side of a set's small objects. One in twenty may be smaller, as labels have slips."""
    return float(np.quantile(sides, 0.05))


def size_for(images: Sequence[LabelledImage]) -> tuple[int, int]:
    """Choose the images' usual proportions, at a scale where the small objects can be seen."""
    sizes = np.array([each.size for each in images], np.float64)
    shape = np.median(sizes / sizes.max(axis=1, keepdims=True), axis=0)
    shape /= shape.max()
    shares = np.concatenate([np.sqrt(area(each.boxes)) / max(each.size) for each in images])
    longer = np.clip(_SMALL_OBJECT / small_side(shares), *_AUTOMATIC_SIDES)
    strides = np.ceil(shape * round(longer / BACKBONE_STRIDE) - 0.25).clip(1).astype(int)
    return int(strides[0]) * BACKBONE_STRIDE, int(strides[1]) * BACKBONE_STRIDE


@dataclass(frozen=True)
class BoxAugmentation(Augmentation):
    flip: bool = True
    paste: int = 0  # For `CopyPaste`, which needs the other images too.

    def __post_init__(self) -> None:
        super().__post_init__()
        check_int("paste", self.paste)

    def __call__(self, sample: LabelledImage, size: tuple[int, int]) -> tuple[Array, Array, Array]:
        """Return the pixels, and the boxes and labels that are still in view."""
        letterbox = Letterbox.fit(sample.size, size, *self.draw_framing())
        pixels = np.asarray(letterbox.apply(sample.open())).transpose(2, 0, 1)
        pixels, whole = pixels.astype(np.float32, order="C"), letterbox.to_input(sample.boxes)
        boxes = clipped(whole, size)
        in_view = (area(boxes) >= LEAST_VISIBLE * area(whole)) & ~sample.crowd
        across, down = self.draw_flips()
        if across:
            pixels, boxes[:, [0, 2]] = pixels[:, :, ::-1], size[1] - boxes[:, [2, 0]]
        if down:
            pixels, boxes[:, [1, 3]] = pixels[:, ::-1], size[0] - boxes[:, [3, 1]]
        return self.recoloured(pixels, 255), boxes[in_view], sample.labels[in_view]
