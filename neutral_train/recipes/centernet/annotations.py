"""What an annotation file says, before it is checked against the image."""

import itertools
import os
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from neutral_train.errors import DataError
from neutral_train.recipes.class_lists import listed_classes
from neutral_train.recipes.images import SUFFIXES, Source, clean_name


@dataclass
class Instance:
    """One labelled object."""

    name: str
    box: tuple[float, ...]
    difficult: bool = False
    crowd: bool = False
    area: float | None = None
    degrees: float = 0  # CVAT turns a box about its centre.


@dataclass
class Annotation:
    file: Path
    place: str  # For messages: the file, and the entry in it.
    image_name: str
    size: tuple[float, float] | None  # The height and width that it claims.
    objects: list[Instance] = field(default_factory=list)
    is_own_file: bool = False  # The file is this image's alone, and is named after it.
    is_relative: bool = False  # Coordinates are shares of the upright image's sides.
    source: Source | None = None  # The image, if the format leaves no doubt.
    split: str | None = None  # If the format says.


@dataclass
class Labels:
    """All that a folder holds in one format."""

    annotations: list[Annotation]
    classes: list[str] = field(default_factory=list)  # If the format lists them.
    category_ids: dict[str, Any] = field(default_factory=dict)  # COCO's own, by class.
    split_lists: dict[Path, str] = field(default_factory=dict)  # Files of images' names.


@dataclass
class Folder:
    """What a reader is given."""

    root: Path
    files: list[Path]
    problems: "ProblemLog"
    classes: list[str] | None = None  # The user's, for a format that has only numbers.

    def ending_in(self, *suffixes: str) -> list[Path]:
        return [file for file in self.files if file.suffix.lower() in suffixes]

    def listed_classes(self) -> list[str] | None:
        return listed_classes(self.files, self.root) or self.classes

    def place(self, file: Path) -> str:
        return str(file.relative_to(self.root))


class ProblemLog:
    """What was mended, and what could not be read. Each entry names its file."""

    def __init__(self) -> None:
        self.notes: dict[str, list[str]] = defaultdict(list)
        self.errors: list[str] = []

    def note(self, what: str, place: object) -> None:
        self.notes[what].append(str(place))

    @contextmanager
    def collecting(self, place: object) -> Iterator[None]:
        """Go on after an error, so that one run finds them all."""
        try:
            yield
        except DataError as error:
            self.errors.append(f"{place}: {error}")
        except UnicodeDecodeError as error:
            self.errors.append(f"{place}: is not UTF-8 text ({error}). Save it as UTF-8.")
        except OSError as error:
            self.errors.append(f"{place}: cannot be read ({error.strerror}).")


def key_parts(path: str) -> list[str]:
    """Return a path's folders and then its name without an image's suffix, spelt for comparing."""
    *folders, name = clean_name(path).casefold().replace("\\", "/").split("/")
    stem, suffix = os.path.splitext(name)
    return [*(each for each in folders if each.strip(".")), stem if suffix in SUFFIXES else name]


def shared_ending(first: str, second: str) -> int:
    """Count the parts at the ends of two paths that agree."""
    pairs = zip(key_parts(first)[::-1], key_parts(second)[::-1], strict=False)
    return sum(1 for _ in itertools.takewhile(lambda pair: pair[0] == pair[1], pairs))
