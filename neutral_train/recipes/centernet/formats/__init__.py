"""The formats that labels come in, and which of them a folder holds."""

import re
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from typing import NamedTuple

from neutral_train.recipes.centernet.annotations import Folder, Labels, ProblemLog
from neutral_train.recipes.centernet.formats.box_table import read_csv
from neutral_train.recipes.centernet.formats.coco import read_coco
from neutral_train.recipes.centernet.formats.labelme import read_labelme
from neutral_train.recipes.centernet.formats.records import read_lst, read_rec
from neutral_train.recipes.centernet.formats.voc import read_voc
from neutral_train.recipes.centernet.formats.yolo import read_yolo
from neutral_train.utils.checks import BadArgument, listing


class Format(NamedTuple):
    title: str
    read: Callable[[Folder], Labels]


FORMATS = {
    "voc": Format("Pascal VOC", read_voc),
    "coco": Format("COCO", read_coco),
    "yolo": Format("YOLO", read_yolo),
    "labelme": Format("labelme", read_labelme),
    "csv": Format("CSV", read_csv),
    "rec": Format("RecordIO", read_rec),
    "lst": Format(".lst", read_lst),
}
# Tables and lists are mostly made from the others, and lie beside them. Rivals share a rank.
_RANKS = (("voc", "coco"), ("yolo", "labelme"), ("csv", "rec"), ("lst",))
_UNREAD = {  # What the start of such a file holds.
    "CVAT": r"<annotations>",
    "Label Studio": r'"(rectanglelabels|polygonlabels)"',
    "Create ML": r'"coordinates"\s*:\s*\{',
    "VIA": r"shape_attributes",
    "Supervisely": r'"classTitle"',
    "KITTI": r"\A[A-Za-z_]+( -?[\d.]+){14}",
}


def read_labels(kind: str, folder: Folder) -> tuple[Format, Labels] | None:
    """`kind` may be "auto". Only the problems of the format that is found are noted.

    Where none is, those of all are.
    """
    logs: dict[str, ProblemLog] = {}
    for rank in _RANKS if kind == "auto" else [(kind,)]:
        logs |= {name: ProblemLog() for name in rank}
        read = {name: FORMATS[name].read(replace(folder, problems=logs[name])) for name in rank}
        found = [name for name in rank if read[name].annotations]
        if len(found) > 1:
            first, second = found
            raise BadArgument(
                f"{folder.root} holds both {FORMATS[first].title} and {FORMATS[second].title} "
                f"annotations. Choose with data.name={first} or data.name={second}.",
                "root",
            )
        if found:
            folder.problems.notes.update(logs[found[0]].notes)
            folder.problems.errors += logs[found[0]].errors
            return FORMATS[found[0]], read[found[0]]
    folder.problems.errors += dict.fromkeys(each for log in logs.values() for each in log.errors)
    return None


def other_layout(folder: Folder) -> str | None:
    """Name a format that is known, and not read."""
    for file in folder.ending_in(".xml", ".json", ".csv", ".txt")[:20]:
        with suppress(OSError), file.open(errors="replace", encoding="utf-8") as text:
            start = text.read(2**16)
            for title, pattern in _UNREAD.items():
                if re.search(pattern, start):
                    return f"{folder.place(file)} is in {title}'s format, which is not read"
    return None


def no_labels_error(kind: str, folder: Folder) -> BadArgument:
    counts = Counter(file.suffix.lower() or "other" for file in folder.files).most_common(6)
    held = listing([f"{count} {suffix}" for suffix, count in counts], 6) or "no"
    titles = [each.title for name, each in FORMATS.items() if kind in (name, "auto")]
    unread = other_layout(folder)
    finding = unread or f"it has {held} files"
    if kind in ("csv", "auto") and not unread and folder.ending_in(".csv", ".tsv"):
        finding += (
            ". A table needs a row for each box, and as its very first row a header such as "
            "filename,class,xmin,ymin,xmax,ymax"
        )
    return BadArgument(
        f"{folder.root} holds no labels that can be read: {finding}. Export them as "
        f"{' or '.join(filter(None, [', '.join(titles[:-1]), titles[-1]]))}.",
        "root",
    )
