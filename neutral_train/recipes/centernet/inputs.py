"""Fits an image to the network's input, with or without augmentation."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from PIL import Image

from neutral_train.recipes.centernet.boxes import Array, LabelledImage, area, clipped
from neutral_train.recipes.images import check_sides
from neutral_train.utils.checks import BadArgument, check_bool, check_number

# ImageNet's, which the backbones were trained with.
_MEAN = np.array([0.485, 0.456, 0.406], np.float32)[:, None, None] * 255
_DEVIATION = np.array([0.229, 0.224, 0.225], np.float32)[:, None, None] * 255
_PADDING = (124, 116, 104)
_BACKBONE_STRIDE = 32
_LEAST_VISIBLE = 0.25  # Of a box that the crop cuts.


def check_size(size: Any) -> tuple[int, int]:
    height, width = check_sides(size)
    if height % _BACKBONE_STRIDE or width % _BACKBONE_STRIDE:
        near = [math.ceil(side / _BACKBONE_STRIDE) * _BACKBONE_STRIDE for side in (height, width)]
        raise BadArgument(f"size must be in multiples of {_BACKBONE_STRIDE}: try {near}.", "size")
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
        canvas = Image.new("RGB", self.size[::-1], _PADDING)
        resized = image.resize((self.width, self.height), Image.Resampling.BILINEAR, reducing_gap=3)
        canvas.paste(resized, (self.left, self.top))
        return canvas

    def pixels(self, image: Image.Image) -> Array:
        """Return (3, height, width) floats from 0 to 255."""
        return np.asarray(self.apply(image)).transpose(2, 0, 1).astype(np.float32, order="C")


def normalised(pixels: Array) -> Array:
    return np.asarray((pixels - _MEAN) / _DEVIATION)


def box_sizes(images: Sequence[LabelledImage], size: tuple[int, int]) -> Array:
    """Return the width and height of every box, in pixels of the input."""
    boxes = [Letterbox.fit(each.size, size).to_input(each.boxes) for each in images]
    joined = np.concatenate([np.zeros((0, 4)), *boxes])
    return np.asarray(joined[:, 2:] - joined[:, :2])


@dataclass(frozen=True)
class Augmentation:
    """Draws from NumPy's global generator, which the Loader seeds for each sample."""

    flip: bool = True
    flip_vertical: bool = False
    zoom: float = 0.0
    shift: float = 0.0
    colour: float = 0.0

    def __post_init__(self) -> None:
        for name in ("flip", "flip_vertical"):
            check_bool(name, getattr(self, name))
        for name in ("zoom", "shift", "colour"):
            check_number(name, getattr(self, name), below=1)

    def __call__(self, sample: LabelledImage, size: tuple[int, int]) -> tuple[Array, Array, Array]:
        """Return the pixels, and the boxes and labels that are still in view."""
        random = np.random
        zoom = (1 + self.zoom) ** random.uniform(-1, 1)
        shift = random.uniform(-self.shift, self.shift, 2).tolist()
        letterbox = Letterbox.fit(sample.size, size, zoom, shift)
        pixels, whole = letterbox.pixels(sample.open()), letterbox.to_input(sample.boxes)
        boxes = clipped(whole, size)
        in_view = (area(boxes) >= _LEAST_VISIBLE * area(whole)) & ~sample.crowd
        if self.flip and random.random() < 0.5:
            pixels, boxes[:, [0, 2]] = pixels[:, :, ::-1], size[1] - boxes[:, [2, 0]]
        if self.flip_vertical and random.random() < 0.5:
            pixels, boxes[:, [1, 3]] = pixels[:, ::-1], size[0] - boxes[:, [3, 1]]
        if self.colour:
            factors = 1 + random.uniform(-self.colour, self.colour, 3)
            pixels = _colour_jitter(pixels, *factors.tolist())
        return pixels, boxes[in_view], sample.labels[in_view]


def _colour_jitter(pixels: Array, brightness: float, contrast: float, saturation: float) -> Array:
    grey = pixels.mean(axis=0)
    level = float(grey.mean())
    pixels = (pixels - grey) * saturation + grey
    return np.asarray((((pixels - level) * contrast + level) * brightness).clip(0, 255))
