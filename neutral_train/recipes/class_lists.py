"""The names of classes, for formats that only number them."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any

from neutral_train.errors import DataError
from neutral_train.recipes.images import clean_name
from neutral_train.recipes.parsing import number
from neutral_train.utils.checks import BadArgument, listing


def is_class_list(file: Path) -> bool:
    name = file.name.lower()
    return name.endswith((".names", ".labels")) or name in ("classes.txt", "class_names.txt")


def listed_classes(files: Iterable[Path], root: Path) -> list[str] | None:
    """Return those of a file with one on each line."""
    found = {}
    for file in filter(is_class_list, files):
        try:
            text = file.read_bytes().decode("utf-8-sig")
        except (OSError, UnicodeDecodeError) as error:
            raise DataError(f"Cannot read {file}: {error}. Save it as UTF-8.") from None
        found[str(file.relative_to(root))] = list(map(clean_name, text.rstrip().splitlines()))
    return the_one_list(found)


def the_one_list(by_file: dict[str, list[str]]) -> list[str] | None:
    if len({tuple(names) for names in by_file.values()}) > 1:
        raise DataError(f"{listing(by_file)} list different classes. Keep only the right one.")
    for place, names in by_file.items():
        if not all(names) or len(set(names)) < len(names):
            raise DataError(f"{place} has a class with no name, or the same name twice.")
    return next(iter(by_file.values()), None)


def name_of(value: object, classes: list[str] | None, where: str) -> str:
    """With no list, a class is called by its number."""
    index = number(value, f"the class of {where}")
    if not index.is_integer() or index < 0 or (classes is not None and index >= len(classes)):
        known = f"from 0 to {len(classes) - 1}" if classes else "from 0 up"
        raise DataError(f"the class of {where} is {index:g}, but classes are numbered {known}.")
    return str(int(index)) if classes is None else classes[int(index)]


def check_classes(given: Any) -> list[str]:
    is_list = isinstance(given, (list, tuple)) and all(type(n) in (str, int) for n in given)
    names = [clean_name(str(name)) for name in given] if is_list else []
    if not names or len(set(names)) < len(names):
        message = f"classes must be a list of different names, such as [cat, dog], not {given!r}."
        raise BadArgument(message, "classes")
    return names
