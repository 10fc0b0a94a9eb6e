"""MXNet's `.rec` and `.lst` files of images with one class each, as im2rec writes them."""

import re
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path

from neutral_train.errors import DataError
from neutral_train.recipes.class_lists import listed_classes, name_of
from neutral_train.recipes.classification.image_files import (
    HELD_OUT_NAMES,
    ImageSettings,
    Listing,
    Sample,
)
from neutral_train.recipes.images import clean_name, files_under, packed_in, visible_in
from neutral_train.recipes.parsing import lines_of
from neutral_train.utils.checks import BadArgument, listing
from neutral_train.utils.limits import MOST_CLASSES

_ONE_CLASS = "a classifier takes one class for each image. For boxes, train centernet"


def list_records(settings: ImageSettings) -> Listing:
    return _listing(settings, ".rec", _records)


def list_lines(settings: ImageSettings) -> Listing:
    return _listing(settings, ".lst", _lines)


def _listing(
    settings: ImageSettings,
    suffix: str,
    read: Callable[[Path, Path, list[str] | None], Iterator[Sample]],
) -> Listing:
    root = Path(settings.root)
    files = list(files_under(root))
    classes = _folder_names(files)
    if settings.classes and not (classes and set(classes) <= set(settings.classes)):
        classes = list(settings.classes)
    classes = listed_classes(files, root) or classes
    splits = defaultdict[str, list[Sample]](list)
    for file in (each for each in files if each.suffix.lower() == suffix):
        words = re.findall("[a-z]+", str(file.relative_to(root).with_suffix("")).lower())
        split = next((word for word in words[::-1] if word in ("train", *HELD_OUT_NAMES)), "train")
        try:
            splits[split] += read(file, root, classes)
        except (OSError, UnicodeDecodeError) as error:
            raise DataError(f"Cannot read {file}: {error}. It must be UTF-8 text.") from None
    if not any(splits.values()):
        raise BadArgument(f"{root} has no {suffix} file with images in it.", "root")
    if "train" not in splits and len(splits) > 1:
        raise DataError(f"{root} has {listing(splits)}, but no {suffix} file to train on.")
    train = splits.pop("train" if "train" in splits else next(iter(splits)))
    if classes is None:
        if (count := 1 + max(int(each.class_name) for each in train)) > MOST_CLASSES:
            raise DataError(f"The labels reach {count - 1}, and the limit is {MOST_CLASSES}.")
        classes = list(map(str, range(count)))
    return Listing(classes, train, splits)


def _folder_names(files: list[Path]) -> list[str] | None:
    """`im2rec --recursive` numbers the folders, and only its lists tell which is which."""
    pairs = set()
    for file in (each for each in files if each.suffix.lower() == ".lst"):
        with suppress(OSError, ValueError):  # Reported if the list itself is used.
            for _, line in lines_of(file):
                _, label, name = line.strip().split("\t")
                pairs.add((float(label), clean_name(name.replace("\\", "/").rpartition("/")[0])))
    names = [name for _, name in sorted(pairs)]
    is_one_each = sorted(label for label, _ in pairs) == list(range(len(set(names))))
    return names if names and all(names) and is_one_each else None


def _records(file: Path, root: Path, classes: list[str] | None) -> Iterator[Sample]:
    for image in packed_in(file):
        if (label := image.unpack().label).size != 1:
            raise DataError(f"{image} has {label.size} labels, and {_ONE_CLASS}.")
        yield Sample(image, name_of(label.item(), classes, str(image)), Path(str(image.index)))


def _lines(file: Path, root: Path, classes: list[str] | None) -> Iterator[Sample]:
    """A line holds a number, the class and the image, with tabs between."""
    base = None
    for count, line in lines_of(file):
        place, cells = f"{file}, line {count}", line.strip().split("\t")
        if len(cells) != 3:
            raise DataError(
                f"{place} has {len(cells)} cells, where a number, a class and an image are needed, "
                f"with tabs between: {_ONE_CLASS}."
            )
        name = Path(cells[2].strip().replace("\\", "/"))
        base = base or _folder_with(name, file, root, place)
        yield Sample(base / name, name_of(cells[1], classes, place), name)


def _folder_with(name: Path, file: Path, root: Path, place: str) -> Path:
    """The list does not say which folder im2rec was given."""
    for folders in ([file.parent], [root], [file.with_suffix("")], visible_in(file.parent)):
        found = [folder for folder in folders if (folder / name).is_file()]
        if len(found) > 1:
            raise DataError(
                f"{place}: {name} is in each of {listing([*map(str, found)])}. Move the list."
            )
        if found:
            return found[0]
    raise DataError(f"{place}: there is no {name} beside the list, or in a folder beside it.")
