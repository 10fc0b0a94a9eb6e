"""COCO: JSON files that list images, categories and boxes."""

from pathlib import Path
from typing import Any

from neutral_train.errors import DataError
from neutral_train.recipes.centernet.annotations import (
    Annotation,
    Folder,
    Instance,
    Labels,
    ProblemLog,
)
from neutral_train.recipes.images import clean_name
from neutral_train.recipes.parsing import (
    around,
    flag,
    number,
    parse_json,
    positive,
    stated_size,
)

_OTHER_TASKS = ("captions_", "person_keypoints_", "panoptic_", "stuff_", "image_info_")
Entry = dict[str, Any]


def read_coco(folder: Folder) -> Labels:
    """A class's id is that in the first file which has the class."""
    annotations, category_ids, problems = list[Annotation](), dict[str, Any](), folder.problems
    for file in folder.ending_in(".json"):
        place = folder.place(file)
        with problems.collecting(place):
            content = None if file.name.startswith(_OTHER_TASKS) else parse_json(file.read_bytes())
            if not isinstance(content, dict) or not {"annotations", "categories"} & content.keys():
                problems.note("Not used, as it is no COCO file of boxes", place)
                continue
            categories = _categories(content)
            names = {key: clean_name(str(entry["name"])) for key, entry in categories.items()}
            annotations += _annotations(content, names, file, place, problems)
            for key in sorted(categories, key=lambda key: (len(key), key)):  # As numbers sort.
                category_ids.setdefault(names[key], categories[key]["id"])
    return Labels(annotations, list(category_ids), category_ids)


def _entries(content: Entry, name: str) -> list[Entry]:
    entries = content.get(name)
    if not isinstance(entries, list) or not all(isinstance(each, dict) for each in entries):
        raise DataError(f'needs "{name}", as a list of objects.')
    return entries


def _key(identifier: Any) -> str:
    """Tools mix 7, 7.0 and "7"."""
    is_whole = isinstance(identifier, float) and identifier.is_integer()
    return str(int(identifier) if is_whole else identifier)


def _by_id(content: Entry, name: str) -> dict[str, Entry]:
    found: dict[str, Entry] = {}
    for count, entry in enumerate(_entries(content, name), 1):
        if not isinstance(entry.get("id"), (int, float, str)):
            raise DataError(f'entry {count} of "{name}" has no id.')
        if found.setdefault(_key(entry["id"]), entry) != entry:
            raise DataError(f'two of its "{name}" have the id {entry["id"]!r}.')
    return found


def _categories(content: Entry) -> dict[str, Entry]:
    categories = _by_id(content, "categories")
    for key, entry in categories.items():
        if not isinstance(entry.get("name"), (str, int)) or not str(entry["name"]).strip():
            raise DataError(f"category {key} has no name.")
    return categories


def _annotations(
    content: Entry, names: dict[str, str], file: Path, place: str, problems: ProblemLog
) -> list[Annotation]:
    images = {}
    for key, entry in _by_id(content, "images").items():
        name = clean_name(str(entry.get("file_name") or entry.get("coco_url") or ""))
        size = stated_size(entry.get("height"), entry.get("width"))
        images[key] = Annotation(file, f"{place}, image {key} ({name})", name, size)
    incomplete = set()
    for count, entry in enumerate(_entries(content, "annotations"), 1):
        key, num_errors = _key(entry.get("image_id")), len(problems.errors)
        with problems.collecting(f"{place}, annotation {count} (id {entry.get('id')})"):
            if key not in images:
                raise DataError(f'its image_id {key} is not among the "images".')
            images[key].objects.append(_object(entry, names))
        if len(problems.errors) > num_errors:  # The lost object would be taught as background.
            incomplete.add(key)
    return [annotation for key, annotation in images.items() if key not in incomplete]


def _object(entry: Entry, names: dict[str, str]) -> Instance:
    if (category := _key(entry.get("category_id"))) not in names:
        raise DataError(f'its category_id {category} is not among the "categories".')
    attributes = entry.get("attributes")
    rotation = attributes.get("rotation") if isinstance(attributes, dict) else None
    return Instance(
        names[category],
        _box(entry),
        difficult=flag(entry.get("ignore"), "ignore"),
        crowd=flag(entry.get("iscrowd"), "iscrowd"),
        area=positive(entry.get("area")),
        degrees=number(rotation or 0, "its rotation"),
    )


def _box(entry: Entry) -> tuple[float, ...]:
    box, polygons = entry.get("bbox"), entry.get("segmentation")
    has_polygons = isinstance(polygons, list) and any(polygons)
    if not box and has_polygons and all(isinstance(each, list) for each in entry["segmentation"]):
        return around([n for polygon in entry["segmentation"] for n in polygon])
    if not isinstance(box, list) or len(box) != 4:
        raise DataError(f"its bbox is {box!r:.60}, but must be [x, y, width, height].")
    left, top, width, height = (number(value, "a value of its bbox") for value in box)
    return left, top, left + width, top + height
