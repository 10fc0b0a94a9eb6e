"""Checks an annotation against its image, and mends what has only one sensible reading."""

from collections.abc import Mapping

import numpy as np

from neutral_train.errors import DataError
from neutral_train.recipes.centernet.annotations import Annotation, ProblemLog
from neutral_train.recipes.centernet.boxes import Array, LabelledImage, area, clipped
from neutral_train.recipes.images import Source, measure

# The EXIF orientations that swap the sides, and whether each then mirrors x and y.
_MIRRORS = {5: (False, False), 6: (True, False), 7: (True, True), 8: (False, True)}
_SLACK = 1.5  # Pixels. VOC counts from 1, and tools round.

TURNED = "Labelled without its EXIF rotation, so the boxes were turned"
UNDECIDED = "Turned upright by its EXIF tag; the boxes fit either way, and are taken as upright"


def clean(
    annotation: Annotation,
    source: Source,
    labels: Mapping[str, int],
    decode: bool,
    problems: ProblemLog,
) -> LabelledImage:
    """Objects whose names are not among `labels` are left out."""
    size, orientation = measure(source, decode)
    boxes = np.array([each.box for each in annotation.objects], np.float64).reshape(-1, 4)
    if (boxes[:, 2:] < boxes[:, :2]).any():
        problems.note("Corners in the wrong order were swapped", annotation.place)
        boxes = np.sort(boxes.reshape(-1, 2, 2), axis=1).reshape(-1, 4)
    if annotation.is_relative:
        boxes = boxes * (size[::-1] * 2)
    elif len(boxes) and 0 < boxes.max() < 1.05 and (boxes % 1).any():
        raise DataError("its coordinates are all between 0 and 1. Give them in pixels.")
    if (degrees := np.array([each.degrees for each in annotation.objects])).any():
        problems.note("A rotated box became the upright one around it", annotation.place)
        boxes = _enclosing(boxes, np.radians(degrees))
    boxes = _on_upright_image(boxes, annotation, size, orientation, problems)
    inside = clipped(boxes, size)
    is_kept = area(inside) > 0
    for what, which in {
        "A box with no area was left out": area(boxes) == 0,
        "A box outside the image was left out": (area(boxes) > 0) & ~is_kept,
        "A box over the edge was cut to the image": is_kept & (abs(inside - boxes) > _SLACK).any(1),
    }.items():
        if which.any():
            problems.note(what, annotation.place)
    earlier = set()
    for index, each in enumerate(annotation.objects):
        if is_kept[index] and (each.name, each.box) in earlier:
            problems.note("A box that stands twice was kept once", annotation.place)
        is_kept[index] &= each.name in labels and (each.name, each.box) not in earlier
        earlier.add((each.name, each.box))
    kept = [each for each, keep in zip(annotation.objects, is_kept, strict=True) if keep]
    areas = (each.area or own for each, own in zip(kept, area(inside[is_kept]), strict=True))
    return LabelledImage(
        source,
        size,
        inside[is_kept],
        labels=np.array([labels[each.name] for each in kept], np.int64),
        difficult=np.array([each.difficult for each in kept], bool),
        crowd=np.array([each.crowd for each in kept], bool),
        areas=np.fromiter(areas, np.float64),
    )


def _enclosing(boxes: Array, angles: Array) -> Array:
    centres, halves = (boxes[:, :2] + boxes[:, 2:]) / 2, (boxes[:, 2:] - boxes[:, :2]) / 2
    halves = abs(np.cos(angles))[:, None] * halves + abs(np.sin(angles))[:, None] * halves[:, ::-1]
    return np.asarray(np.hstack([centres - halves, centres + halves]).round(6))


def _fits(boxes: Array, size: tuple[float, float]) -> bool:
    """A box that is a little over the edge is no evidence of anything."""
    return bool((boxes[:, 2:] <= np.add(size[::-1], 0.1 * min(size))).all())


def _on_upright_image(
    boxes: Array,
    annotation: Annotation,
    size: tuple[int, int],
    orientation: int,
    problems: ProblemLog,
) -> Array:
    stated, place, stored = annotation.size, annotation.place, size[::-1]
    is_decided = False
    if orientation in _MIRRORS and size != stored:
        # Some tools ignore the tag. The boxes are better evidence of that than the stated size.
        fits_upright, fits_stored = _fits(boxes, size), _fits(boxes, stored)
        if fits_stored if fits_upright != fits_stored else stated == stored:
            problems.note(TURNED, place)
            return _turned(boxes, size, orientation)
        is_decided = fits_upright != fits_stored or stated == size
    if orientation in range(2, 9) and len(boxes):
        decided = "Turned upright by its EXIF tag, as it was labelled"
        problems.note(decided if is_decided else UNDECIDED, place)
    if stated is not None and stated != size and len(boxes):
        sizes = f"{stated[1]:g}x{stated[0]:g} stated, {size[1]}x{size[0]} real"
        # Tools swap the sides, and round them. Any other size may be the one that was labelled.
        is_slip = stated == stored or np.allclose(stated, size, 0, _SLACK)
        if _fits(boxes, stated) and not (is_slip and _fits(boxes, size)):
            raise DataError(
                f"the image seems to have been resized or turned after it was labelled ({sizes}). "
                "Restore it, or scale the boxes. If only the stated sizes are wrong, give "
                "data.ignore_stated_size=true."
            )
        what = "The stated size is wrong; the boxes are taken as they stand"
        problems.note(what, f"{place} ({sizes})")
    return boxes


def _turned(boxes: Array, size: tuple[int, int], orientation: int) -> Array:
    corners = boxes.reshape(-1, 2, 2)[:, :, ::-1]
    corners = np.where(_MIRRORS[orientation], np.subtract(size[::-1], corners), corners)
    return np.sort(corners, axis=1).reshape(-1, 4)
