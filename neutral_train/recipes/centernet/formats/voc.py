"""Pascal VOC: one XML file for each image, and lists of names for the splits."""

import codecs
from pathlib import Path
from xml.etree.ElementTree import Element, ParseError

from neutral_train.errors import DataError
from neutral_train.recipes.centernet.annotations import (
    Annotation,
    Folder,
    Instance,
    Labels,
)
from neutral_train.recipes.images import clean_name
from neutral_train.recipes.parsing import flag, number, stated_size
from neutral_train.utils.imports import require

_CORNERS = ("xmin", "ymin", "xmax", "ymax")


def read_voc(folder: Folder) -> Labels:
    annotations, problems = [], folder.problems
    for file in folder.ending_in(".xml"):
        place = folder.place(file)
        with problems.collecting(place):
            tree = _parse(file.read_bytes())
            if _tag(tree) == "annotation":
                annotations.append(_annotation(tree, file, place))
            elif any(_tag(element) == "bndbox" for element in tree.iter()):
                raise DataError(f"starts with <{_tag(tree)}>. VOC has one <annotation> in a file.")
            else:
                problems.note("Not used, as it is no VOC annotation", place)
    return Labels(annotations)


def _parse(raw: bytes) -> Element:
    xml = require("defusedxml.ElementTree", "recipes", "Reading Pascal VOC")
    # An editor that saves as UTF-8 leaves the old declaration, and the parser would believe that.
    parser = xml.XMLParser(encoding="utf-8" if raw.startswith(codecs.BOM_UTF8) else None)
    try:
        parser.feed(raw.lstrip())
        tree: Element = parser.close()
    except xml.EntitiesForbidden:
        raise DataError("declares XML entities, which are unsafe. Remove its DOCTYPE.") from None
    except (ParseError, ValueError, LookupError) as error:
        raise DataError(
            f"is not well-formed XML ({error}). Check its tags, and save it as UTF-8 with "
            'encoding="UTF-8" in any <?xml ...?> line.'
        ) from None
    return tree


def _tag(element: Element) -> str:
    return element.tag.rpartition("}")[2].lower()


def _only(parent: Element | None, tag: str) -> Element | None:
    """Look at children alone: a person's <part> has a name and a box of its own."""
    found = [child for child in (() if parent is None else parent) if _tag(child) == tag]
    if len(found) > 1:
        raise DataError(f"has <{tag}> {len(found)} times where one belongs.")
    return found[0] if found else None


def _text(parent: Element | None, tag: str) -> str:
    child = _only(parent, tag)
    return "" if child is None else clean_name("".join(child.itertext()))


def _annotation(tree: Element, file: Path, place: str) -> Annotation:
    size = _only(tree, "size")
    elements = [element for element in tree.iter() if _tag(element) == "object"]
    objects = [_object(element, count) for count, element in enumerate(elements, 1)]
    holders = (each for each in tree.iter() if _tag(each) not in ("object", "part"))
    for holder in holders:
        if any(_tag(child) == "bndbox" for child in holder):
            raise DataError(f"has a <bndbox> in <{_tag(holder)}>. VOC puts each in an <object>.")
    stated = stated_size(_text(size, "height"), _text(size, "width"))
    return Annotation(file, place, _text(tree, "filename"), stated, objects, is_own_file=True)


def _object(element: Element, count: int) -> Instance:
    name, box = _text(element, "name"), _only(element, "bndbox")
    if not name:
        raise DataError(f"object {count} has no <name>.")
    if box is None:
        raise DataError(f"object {count} ({name}) has no <bndbox>. Export upright boxes.")
    corners = tuple(number(_text(box, tag), f"<{tag}> of object {count}") for tag in _CORNERS)
    attributes = (each for each in element.iter() if _tag(each) == "attribute")
    rotation = next((_text(a, "value") for a in attributes if _text(a, "name") == "rotation"), 0)
    difficult = flag(_text(element, "difficult"), f"<difficult> of object {count}")
    degrees = number(rotation, f"object {count}'s rotation")
    return Instance(name, corners, difficult, degrees=degrees)
