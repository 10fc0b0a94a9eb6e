"""labelme: a JSON file for each image, with a list of shapes."""

import math
from pathlib import Path
from typing import Any

from neutral_train.errors import DataError
from neutral_train.recipes.centernet.annotations import (
    Annotation,
    Folder,
    Instance,
    Labels,
)
from neutral_train.recipes.images import clean_name
from neutral_train.recipes.parsing import (
    around,
    flag,
    from_centre,
    number,
    parse_json,
    stated_size,
)

_WITH_AN_AREA = ("polygon", "rectangle", "circle", "mask", "rotation", "oriented_rectangle")
_WITHOUT_ONE = ("point", "points", "line", "linestrip")


def read_labelme(folder: Folder) -> Labels:
    annotations = []
    for file in folder.ending_in(".json"):
        with folder.problems.collecting(folder.place(file)):
            content = parse_json(file.read_bytes())
            if isinstance(content, dict) and content.keys() & {"shapes", "imagePath"}:
                annotations.append(_annotation(content, file, folder))
    return Labels(annotations)


def _annotation(content: dict[str, Any], file: Path, folder: Folder) -> Annotation:
    shapes, place = content.get("shapes"), folder.place(file)
    if not isinstance(shapes, list) or not all(isinstance(each, dict) for each in shapes):
        raise DataError('needs "shapes", as a list of objects.')
    objects: dict[object, Instance] = {}
    for count, shape in enumerate(shapes, 1):
        label, kind = shape.get("label"), shape.get("shape_type") or "polygon"
        if not isinstance(label, (str, int)) or not (name := clean_name(str(label))):
            raise DataError(f"shape {count} has no label.")
        if kind in _WITHOUT_ONE or name == "_background_":
            folder.problems.note("A point, a line or the background was left out", place)
            continue
        if kind not in _WITH_AN_AREA:
            raise DataError(f"shape {count} is a {kind!r:.40}, which is not read.")
        if name == "__ignore__":
            folder.problems.note("A region to ignore was left out", place)
            continue
        # The parts of one object, say on both sides of a post, share a group.
        key = count if shape.get("group_id") is None else (name, str(shape["group_id"]))
        box = _box(shape.get("points"), kind, count)
        box = around([*objects[key].box, *box]) if key in objects else box
        objects[key] = Instance(name, box, flag(shape.get("difficult"), "difficult"))
    size = stated_size(content.get("imageHeight"), content.get("imageWidth"))
    name = clean_name(str(content.get("imagePath") or ""))
    return Annotation(file, place, name, size, list(objects.values()), is_own_file=True)


def _box(points: Any, kind: str, count: int) -> tuple[float, ...]:
    are_pairs = isinstance(points, list) and all(
        isinstance(p, list) and len(p) == 2 for p in points
    )
    if not are_pairs or len(points) < 2:
        raise DataError(f"shape {count} needs at least two points, each as [x, y].")
    values = [number(each, f"a point of shape {count}") for point in points for each in point]
    if kind != "circle":
        return around(values)
    diameter = 2 * math.dist(values[:2], values[2:4])  # The centre, and a point on the edge.
    return from_centre(values[0], values[1], diameter, diameter)
