"""What an annotation file says, before it is checked against the image."""

import itertools
import os
import unicodedata
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path

from neutral_train.errors import DataError
from neutral_train.recipes.images import SUFFIXES


@dataclass
class Object:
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
    objects: list[Object] = field(default_factory=list)


class Findings:
    """What was mended, and what could not be read. Each entry names its file."""

    def __init__(self) -> None:
        self.notes: dict[str, list[str]] = defaultdict(list)
        self.faults: list[str] = []

    def note(self, what: str, place: object) -> None:
        self.notes[what].append(str(place))

    @contextmanager
    def reading(self, place: object) -> Iterator[None]:
        """Go on after a fault, so that one run finds them all."""
        try:
            yield
        except DataError as error:
            self.faults.append(f"{place}: {error}")


def clean_name(text: str) -> str:
    """macOS spells accents in two characters, and other systems in one."""
    return unicodedata.normalize("NFC", text.strip())


def key_parts(path: str) -> list[str]:
    """Return a path's folders and then its name without an image's suffix, spelt for comparing."""
    *folders, name = clean_name(path).casefold().replace("\\", "/").split("/")
    stem, suffix = os.path.splitext(name)
    return [*(each for each in folders if each.strip(".")), stem if suffix in SUFFIXES else name]


def shared_ending(first: str, second: str) -> int:
    """Count the parts at the ends of two paths that agree."""
    pairs = zip(key_parts(first)[::-1], key_parts(second)[::-1], strict=False)
    return sum(1 for _ in itertools.takewhile(lambda pair: pair[0] == pair[1], pairs))
