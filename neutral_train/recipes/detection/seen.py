"""Keeps the images that a detector was trained on out of its score."""

from collections.abc import Collection, Iterable
from dataclasses import replace
from pathlib import Path

from neutral_train.errors import DataError
from neutral_train.recipes.detection.boxes import DetectionData, LabelledImage
from neutral_train.recipes.detection.splits import AGAIN
from neutral_train.recipes.holdout import fingerprint


def fingerprints(images: Iterable[LabelledImage]) -> set[int]:
    """Generated images have none."""
    return {fingerprint(image.source) for image in images if isinstance(image.source, Path)}


def without_seen(data: DetectionData, trained_on: Collection[int]) -> DetectionData:
    """Only naming one split as both `data.train` and `data.val` scores on training images."""
    name = data.split_names[1]
    if name.endswith(AGAIN):
        return data
    new, seen = [], []
    for image in data.val:
        if any(each in trained_on for each in fingerprints([image])):
            seen.append(str(image.source))
        else:
            new.append(image)
    if not seen:
        return data
    if not new:
        raise DataError(
            f"Every image of {name!r} is also a training image, or a copy of one, so a score would "
            "be too high. Choose others with data.val. To score on training images on purpose, "
            "give data.train and data.val the same name, such as all."
        )
    notes = {**data.notes, "Left out of the score, as it or a copy is a training image": seen}
    return replace(data, val=new, notes=notes)
