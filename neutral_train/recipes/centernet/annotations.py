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
