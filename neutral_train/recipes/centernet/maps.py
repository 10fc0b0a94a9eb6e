"""From boxes to CenterNet's three maps, and back.

The heatmap has a peak at each object's centre. That cell of the other two holds the box's width
and height, and where the centre lies from the cell's corner. All are in cells of `STRIDE` pixels.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from neutral_train.recipes.centernet.boxes import Array, Detections, iou

STRIDE = 4
_OVERLAP = 0.7
_REGION_SIGMA = 0.09  # Of a box's side, as in TTFNet (Liu et al., 2020).
_LEAST_SIGMA = 0.5  # Of a cell. The peak of a small object is often one cell off.
_REGION_EDGE = 0.05  # Of the Gaussian's height.
_PEAK = 1 / _LEAST_SIGMA**2  # As a claim on a cell, it beats any region's.


class Targets(NamedTuple):
    heatmap: Array  # (classes, rows, columns)
    sizes: Array  # (2, rows, columns)
    offsets: Array  # (2, rows, columns)
    centres: Array  # (1, rows, columns): how much `sizes` and `offsets` count, 1 an object.


def _empty(num_classes: int, size: Sequence[int]) -> Targets:
    grid = (size[0] // STRIDE, size[1] // STRIDE)
    return Targets(*(np.zeros((depth, *grid), np.float32) for depth in (num_classes, 2, 2, 1)))


def encode(boxes: Array, labels: Array, num_classes: int, size: Sequence[int]) -> Targets:
    targets = _empty(num_classes, size)
    grid = targets.heatmap.shape[1:]
    for (left, top, right, bottom), label in zip((boxes / STRIDE).tolist(), labels, strict=True):
        x, y, width, height = (left + right) / 2, (top + bottom) / 2, right - left, bottom - top
        row, column = min(int(y), grid[0] - 1), min(int(x), grid[1] - 1)
        _draw_peak(targets.heatmap[label], row, column, _radius(width, height))
        targets.sizes[:, row, column] = width, height
        targets.offsets[:, row, column] = x - column, y - row
        targets.centres[0, row, column] = 1
    return targets


def encode_regions(boxes: Array, labels: Array, num_classes: int, size: Sequence[int]) -> Targets:
    """Every cell near a centre holds the box, so a large object gives many examples of its size.

    The heatmap's peak has the region's shape. A cell in two regions goes to the smaller object,
    unless the other's peak is there.
    """
    heatmap, sizes, offsets, centres = targets = _empty(num_classes, size)
    grid = centres.shape[1:]
    heights, claims, owners = np.zeros(grid), np.zeros(grid), np.zeros(grid, np.int64)
    for number, (box, label) in enumerate(zip(boxes / STRIDE, labels, strict=True), 1):
        middle, sides = (box[:2] + box[2:]) / 2, box[2:] - box[:2]
        sigmas = np.maximum(_REGION_SIGMA * sides, _LEAST_SIGMA)
        column, row = peak = np.minimum(middle.astype(int), np.subtract(grid[::-1], 1))
        np.maximum(heatmap[label], _gaussian(grid, peak, sigmas), out=heatmap[label])
        gaussian = _gaussian(grid, middle - 0.5, sigmas)
        claim = np.where(gaussian > _REGION_EDGE, gaussian / sigmas.prod(), 0)
        claim[row, column] += _PEAK
        rows, columns = own = np.nonzero(claim > claims)
        claims[own], heights[own], owners[own] = claim[own], gaussian[own], number
        sizes[:, rows, columns] = sides[:, None]
        offsets[:, rows, columns] = middle[0] - columns, middle[1] - rows
    totals = np.bincount(owners.ravel(), heights.ravel())
    centres[0] = heights / np.maximum(totals, _REGION_EDGE)[owners]
    return targets


def _gaussian(grid: Sequence[int], middle: Array, sigmas: Array) -> Array:
    """`middle` and `sigmas` are across and down, in cells."""
    across, down = (
        np.exp(-0.5 * ((np.arange(length) - at) / sigma) ** 2)
        for length, at, sigma in zip(grid[::-1], middle, sigmas, strict=True)
    )
    return np.outer(down, across)


def _radius(width: float, height: float) -> int:
    """GluonCV's radius, so that its weights fine-tune on the targets that they know."""
    width, height = math.ceil(width), math.ceil(height)
    half_sum = _OVERLAP * (width + height)
    return int(math.sqrt(half_sum**2 + 4 * _OVERLAP * (1 - _OVERLAP) * width * height) - half_sum)


def _draw_peak(plane: Array, row: int, column: int, radius: int) -> None:
    rows = np.arange(max(0, row - radius), min(plane.shape[0], row + radius + 1))
    columns = np.arange(max(0, column - radius), min(plane.shape[1], column + radius + 1))
    squared = (rows[:, None] - row) ** 2 + (columns - column) ** 2
    window = plane[rows[0] : rows[-1] + 1, columns[0] : columns[-1] + 1]
    window[:] = np.maximum(window, np.exp(-squared / (2 * ((2 * radius + 1) / 6) ** 2)))


def mirrored(heatmap: Array, sizes: Array, offsets: Array) -> list[Array]:
    """Turn the maps of mirror images into those of the images."""
    across, down = np.split(offsets, 2, axis=-3)
    return [each[..., ::-1] for each in (heatmap, sizes, np.concatenate([1 - across, down], -3))]


def decode(
    heatmap: Array, sizes: Array, offsets: Array, top_k: int, threshold: float = math.inf
) -> Detections:
    """Return one image's highest peaks, as boxes in pixels of the input.

    They are `top_k`, or all that reach `threshold` if those are more.
    """
    padded = np.pad(heatmap, ((0, 0), (1, 1), (1, 1)))
    across = np.maximum(np.maximum(padded[:, :, :-2], padded[:, :, 1:-1]), padded[:, :, 2:])
    around = np.maximum(np.maximum(across[:, :-2], across[:, 1:-1]), across[:, 2:])
    peaks = np.flatnonzero((heatmap == around) & (heatmap > 0))
    top_k = max(top_k, np.count_nonzero(heatmap.ravel()[peaks].astype(np.float64) >= threshold))
    peaks = peaks[np.argsort(-heatmap.ravel()[peaks], kind="stable")[:top_k]]
    labels, rows, columns = np.unravel_index(peaks, heatmap.shape)
    centres = np.stack([columns, rows], axis=1) + offsets[:, rows, columns].T.astype(np.float64)
    halves = sizes[:, rows, columns].T / 2
    boxes = np.concatenate([centres - halves, centres + halves], axis=1) * STRIDE
    return Detections(boxes, heatmap.ravel()[peaks].astype(np.float64), labels)


def non_max_suppression(found: Detections, iou_threshold: float) -> Detections:
    """A large object may have several peaks. Drop a box that a better one of its class covers."""
    is_kept = np.ones(len(found.boxes), bool)
    for label in np.unique(found.labels):
        rest = np.flatnonzero(found.labels == label)
        while len(rest) > 1:  # Row by row, as a low threshold lets thousands through.
            best, rest = rest[:1], rest[1:]
            is_covered = iou(found.boxes[best], found.boxes[rest])[0] > iou_threshold
            is_kept[rest[is_covered]] = False
            rest = rest[~is_covered]
    return found.select(is_kept)
