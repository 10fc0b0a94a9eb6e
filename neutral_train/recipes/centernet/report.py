"""The report on the data, which is printed before training."""

from collections.abc import Sequence

import numpy as np

from neutral_train.recipes.centernet.boxes import DetectionData, LabelledImage
from neutral_train.recipes.centernet.inputs import box_sizes
from neutral_train.utils.checks import listing
from neutral_train.utils.text import printable, table

_MOST_CLASSES_SHOWN = 20
_TINY = 8  # Pixels: two cells of the heatmap.


def data_report(data: DetectionData, size: tuple[int, int], in_full: bool = False) -> str:
    """Unless `in_full`, long lists are cut short."""
    splits = (data.train, data.val)
    counts = [_boxes_by_class(images, len(data.classes)) for images in splits]
    shown = data.classes if in_full else data.classes[:_MOST_CLASSES_SHOWN]
    rows = [
        ("", *data.split_names),
        ("images", *map(len, splits)),
        ("  with no objects", *(sum(not len(each.boxes) for each in split) for split in splits)),
        ("boxes", *map(sum, counts)),
        *((f"  {name}", counts[0][n], counts[1][n]) for n, name in enumerate(shown)),
    ]
    remarks = []
    if len(shown) < len(data.classes):
        remarks.append(f"There are {len(data.classes) - len(shown)} more classes.")
    if unseen := [name for name, count in zip(data.classes, counts[0], strict=True) if not count]:
        remarks.append(f"No box to train on for: {listing(unseen)}.")
    if tiny := int((box_sizes(data.train, size).min(axis=1) < _TINY).sum()):
        remarks.append(
            f"Boxes under {_TINY} pixels at data.size {list(size)}: {tiny}. A larger size finds "
            "more of them."
        )
    parts = [printable(data.origin), table(rows, right=(1, 2)), *map(printable, remarks)]
    return "\n".join([*parts, *note_lines(data, in_full)])


def note_lines(data: DetectionData, in_full: bool = False) -> list[str]:
    lines = []
    for what, places in data.notes.items():
        distinct = [printable(place) for place in dict.fromkeys(places)]
        shown = "".join(f"\n  {place}" for place in distinct) if in_full else listing(distinct, 3)
        lines.append(f"{what}:{shown}" if in_full else f"{what}: {shown}")
    return lines


def _boxes_by_class(images: Sequence[LabelledImage], num_classes: int) -> list[int]:
    labels = [label for image in images for label in image.labels.tolist()]
    return [int(count) for count in np.bincount(np.array(labels, np.int64), minlength=num_classes)]
