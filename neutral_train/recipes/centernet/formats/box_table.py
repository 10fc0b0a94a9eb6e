"""A CSV file with a row for each box. Its header says what the columns are."""

import csv
import io
import re
from pathlib import Path

from neutral_train.errors import DataError
from neutral_train.recipes.centernet.annotations import (
    Annotation,
    Folder,
    Instance,
    Labels,
)
from neutral_train.recipes.images import SUFFIXES, clean_name
from neutral_train.recipes.parsing import flag, from_centre, number, stated_size
from neutral_train.utils.checks import listing

# By role: the names that tools give a column, without case or punctuation, the likeliest first.
_NAMES = {
    "image": "filename imagepath imagename filepath image path file img frame imageid",
    "class": "classname labelname class label category celltype name type classid",
    "left": "xmin x1 left bboxx",
    "top": "ymin y1 top bboxy",
    "right": "xmax x2 right",
    "bottom": "ymax y2 bottom",
    "x": "xcenter xcentre centerx cx",
    "y": "ycenter ycentre centery cy",
    "width": "bboxwidth boxwidth w width",
    "height": "bboxheight boxheight h height",
    "image width": "imagewidth imgwidth",
    "image height": "imageheight imgheight",
    "split": "split subset set",
    "difficult": "difficult",
    "crowd": "iscrowd isgroupof",
}
_BOXES = (
    ("left", "top", "right", "bottom"),
    ("left", "top", "width", "height"),
    ("x", "y", "width", "height"),
)
_WITHOUT_A_HEADER = ["image", "xmin", "ymin", "xmax", "ymax", "class"]  # As keras-retinanet has it.

Row = dict[str, str]


def read_csv(folder: Folder) -> Labels:
    annotations = []
    for file in folder.ending_in(".csv", ".tsv"):
        with folder.problems.collecting(folder.place(file)):
            annotations += _annotations(file, folder)
    return Labels(annotations)


def _annotations(file: Path, folder: Folder) -> list[Annotation]:
    text, place = file.read_bytes().decode("utf-8-sig"), folder.place(file)
    delimiter = max(",;\t", key=text.lstrip().partition("\n")[0].count)
    reader = csv.reader(io.StringIO(text, newline=None), delimiter=delimiter, skipinitialspace=True)
    try:
        rows = [
            (reader.line_num, [*map(clean_name, row)]) for row in reader if "".join(row).strip()
        ]
    except csv.Error as error:
        raise DataError(f"line {reader.line_num} is not valid CSV ({error}).") from None
    first = rows[0][1] if rows else [""]
    has_header = Path(first[0]).suffix.lower() not in SUFFIXES or len(first) != 6
    header = rows.pop(0)[1] if has_header and rows else _WITHOUT_A_HEADER
    if (columns := _columns(header)) is None:
        folder.problems.note("Not used, as its first row names no image and box", place)
        return []
    images, broken = dict[str, Annotation](), set()
    for count, cells in rows:
        row = {role: cells[n] if n < len(cells) else "" for role, n in columns.items()}
        name, num_errors = row["image"], len(folder.problems.errors)
        size = stated_size(row.get("image height"), row.get("image width"))
        own = images.setdefault(name, Annotation(file, f"{place}, line {count}", name, size))
        with folder.problems.collecting(f"{place}, line {count}"):
            if any(cells[len(header) :]):
                raise DataError("has more values than the header has names.")
            own.objects += _objects(row)
            own.split = row.get("split") or own.split
        if len(folder.problems.errors) > num_errors:  # The lost box would be taught as background.
            broken.add(name)
    corners = [abs(n) for each in images.values() for one in each.objects for n in one.box]
    is_relative = max(corners, default=2) < 1.05
    for each in images.values():
        each.is_relative = is_relative
    return [each for name, each in images.items() if name not in broken]


def _columns(header: list[str]) -> dict[str, int] | None:
    """Return each role's column, or None if this is no table of boxes."""
    plain = [re.sub(r"[\W_]", "", name).lower() for name in header]
    columns = {}
    for role, names in _NAMES.items():
        if found := next((name for name in names.split() if name in plain), None):
            if plain.count(found) > 1:
                raise DataError(f"has the column {header[plain.index(found)]!r} twice.")
            columns[role] = plain.index(found)
    if not any(columns.keys() >= set(box) for box in _BOXES):
        if {"x", "y"} <= set(plain) or "bbox" in plain:
            raise DataError(
                "does not say whether x and y are a box's corner or its centre. Give it the "
                "columns xmin, ymin, xmax and ymax; or xmin and ymin, or x_center and y_center, "
                "with width and height."
            )
        return None
    if "right" in columns:  # Then a plain width is the image's, as in TensorFlow's tables.
        for side in {"width", "height"} & columns.keys():
            if plain[index := columns.pop(side)] == side:
                columns.setdefault(f"image {side}", index)
    others = [name for n, name in enumerate(header) if name and n not in columns.values()]
    for role, name in (("image", "filename"), ("class", "class")):
        if role not in columns and (others or role == "image"):
            raise DataError(
                f"has no column for the {role} among {listing(header, 12)}. Name it {name}."
            )
    return columns


def _objects(row: Row) -> list[Instance]:
    """A row with neither a class nor a box names an image that shows no object."""
    roles = next(box for box in _BOXES if row.keys() >= set(box))
    if not row["image"]:
        raise DataError("names no image.")
    if not any(row.get(role) for role in (*roles, "class")):
        return []
    if not (name := row.get("class", "object")):
        raise DataError("has a box, but no class.")
    a, b, c, d = (number(row[role], f"its {role}") for role in roles)
    box = (a, b, c, d) if "right" in roles else (a, b, a + c, b + d)
    flags = (flag(row.get(role), role) for role in ("difficult", "crowd"))
    return [
        Instance(name, from_centre(a, b, c, d) if "x" in roles else box, next(flags), next(flags))
    ]
