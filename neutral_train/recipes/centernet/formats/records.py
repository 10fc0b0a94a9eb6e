"""MXNet's `.lst` and `.rec` files of boxes, as im2rec, GluonCV and MXNet's SSD have them.

A label starts with the length of its header and that of an object. An object is a class's number,
its corners as shares of the image's sides, and perhaps whether it is difficult.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np

from neutral_train.errors import DataError
from neutral_train.recipes.centernet.annotations import Annotation, Folder, Instance, Labels
from neutral_train.recipes.class_lists import name_of
from neutral_train.recipes.images import packed_in
from neutral_train.recipes.parsing import lines_of, number


def read_rec(folder: Folder) -> Labels:
    if not (files := folder.ending_in(".rec")):
        return Labels([])
    annotations, classes = [], folder.listed_classes()
    for file in files:
        with folder.problems.collecting(folder.place(file)):
            for index, image in enumerate(packed_in(file)):
                with folder.problems.collecting(place := f"{folder.place(file)}, record {index}"):
                    objects = _objects(np.atleast_1d(image.unpack().label).tolist(), classes)
                    annotations.append(Annotation(file, place, "", None, objects, source=image))
    return _labels(annotations, classes)


def read_lst(folder: Folder) -> Labels:
    if not (files := folder.ending_in(".lst")):
        return Labels([])
    annotations, classes = [], folder.listed_classes()
    for file in files:
        with folder.problems.collecting(folder.place(file)):
            for count, line in lines_of(file):
                with folder.problems.collecting(place := f"{folder.place(file)}, line {count}"):
                    cells = line.strip().split("\t")  # A number, the label and the image.
                    objects = _objects(cells[1:-1], classes)
                    annotations.append(Annotation(file, place, cells[-1], None, objects))
    return _labels(annotations, classes)


def _objects(label: Sequence[Any], classes: list[str] | None) -> list[Instance]:
    values = [number(each, "a value of its label") for each in label]
    start, width = values[:2] if len(values) > 1 else (0, 0)
    if (
        start % 1
        or width % 1
        or not 2 <= start <= len(values)
        or width < 5
        or (len(values) - start) % width
    ):
        raise DataError(
            "its label holds no boxes. With tabs between, it needs the length of its header, the "
            "length of an object, and each object's class and corners."
        )
    rows = np.reshape(values[int(start) :], (-1, int(width))).tolist()
    return [
        Instance(name_of(row[0], classes, f"object {n}"), tuple(row[1:5]), row[5:6] == [1])
        for n, row in enumerate(rows, 1)
        if row[0] != -1  # Padding.
    ]


def _labels(annotations: list[Annotation], classes: list[str] | None) -> Labels:
    """GluonCV also takes pixels, and is then told so."""
    corners = (abs(n) for each in annotations for one in each.objects for n in one.box)
    is_relative = max(corners, default=0) < 1.5
    for each in annotations:
        each.is_relative = is_relative
    return Labels(annotations, classes or [])
