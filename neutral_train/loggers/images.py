"""Turns an image, or a batch of them, into the uint8 pixels that TensorBoard expects."""

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

from neutral_train.backend.values import to_numpy
from neutral_train.errors import UsageError
from neutral_train.utils.checks import check_choice

_LAYOUTS = ("HW", "CHW", "HWC", "NHW", "NCHW", "NHWC")
_CHANNEL_COUNTS = (3, 1, 4)  # The likeliest first.


def to_pixels(
    image: Any, layout: str | None, value_range: tuple[float, float] | None
) -> NDArray[np.uint8]:
    """Return HWC pixels with 3 or 4 channels. A batch becomes a grid."""
    values = to_numpy(image)
    if values.dtype.kind not in "biuf" or not values.size:
        raise UsageError(f"An image must be a numeric array, not {values.dtype} {values.shape}.")
    layout = check_choice("layout", layout, _LAYOUTS) if layout else _guess_layout(values.shape)
    if len(layout) != values.ndim:
        raise UsageError(f"The layout {layout} does not fit an image of shape {values.shape}.")
    for axis in "NC":
        if axis not in layout:
            values, layout = values[None], axis + layout
    values = values.transpose([layout.index(axis) for axis in "NHWC"])
    if values.shape[3] not in _CHANNEL_COUNTS:
        raise UsageError(f"An image needs 1, 3 or 4 channels, but this has {values.shape[3]}.")
    grid = _grid(_to_bytes(values, value_range))
    return grid.repeat(3, axis=2) if grid.shape[2] == 1 else grid


def _guess_layout(shape: tuple[int, ...]) -> str:
    if len(shape) == 2:
        return "HW"
    if len(shape) in (3, 4):
        batch = "N" if len(shape) == 4 else ""
        for count in _CHANNEL_COUNTS:
            if shape[-3] == count:
                return batch + "CHW"
            if shape[-1] == count:
                return batch + "HWC"
    raise UsageError(
        f"Cannot tell the layout of an image of shape {shape}: no end axis has 1, 3 or 4 channels. "
        "For a stack of grey maps, pass layout='NHW'."
    )


def _to_bytes(values: NDArray[Any], value_range: tuple[float, float] | None) -> NDArray[np.uint8]:
    numbers = values.astype(np.float64)
    low, high = value_range or _guess_range(numbers[np.isfinite(numbers)], values.dtype)
    if not high > low:
        raise UsageError(f"value_range must be (low, high) with low < high, not {value_range}.")
    scaled = np.nan_to_num((numbers - low) * (255 / (high - low)), posinf=255, neginf=0)
    pixels: NDArray[np.uint8] = np.rint(scaled).clip(0, 255).astype(np.uint8)
    return pixels


def _guess_range(finite: NDArray[Any], dtype: np.dtype[Any]) -> tuple[float, float]:
    if dtype == np.uint8 or not finite.size:
        return 0, 255
    low, high = float(finite.min()), float(finite.max())
    if low >= -0.05 and high <= 1.05:  # Resampling overshoots a little.
        return 0, 1
    if low >= 0 and 2 < high <= 255.5:
        return 0, 255
    return (low, high) if high > low else (low - 1, low + 1)  # Normalised: stretch it.


def _grid(images: NDArray[np.uint8]) -> NDArray[np.uint8]:
    count, height, width, channels = images.shape
    columns = math.ceil(math.sqrt(count))
    rows = math.ceil(count / columns)
    # Each cell has a grey line below and to the right, so that dark images do not run together.
    cells = np.full((rows * columns, height + 1, width + 1, channels), 128, np.uint8)
    cells[:count, :height, :width] = images
    tiled = cells.reshape(rows, columns, *cells.shape[1:]).swapaxes(1, 2)
    return tiled.reshape(rows * (height + 1), columns * (width + 1), channels)[:-1, :-1]
