"""The names that metrics get in a place that does not take every name."""

import logging
import re
from collections.abc import Callable, Collection, Iterable
from itertools import count

_log = logging.getLogger("neutral_train")


def plain_tag(name: str) -> str:
    """Return `name` without the characters that tensorboardX would replace."""
    return re.sub(r"[^\w/.-]", "_", name).lstrip("/")


class Tags(dict[str, str]):
    """Gives each name a tag of its own when it is first asked for.

    Args:
        place: Where the tags are shown, for a message.
        clean: Returns the nearest name that the place takes.
        reserved: Tags that the place uses itself.

    >>> tags = Tags()
    >>> tags.assign(["red cell", "red_cell", "white cell"])
    >>> tags
    {'red_cell': 'red_cell', 'red cell': 'red_cell_2', 'white cell': 'white_cell'}
    """

    def __init__(
        self,
        place: str = "TensorBoard",
        clean: Callable[[str], str] = plain_tag,
        reserved: Collection[str] = (),
    ) -> None:
        super().__init__()
        self._place, self._clean, self._reserved = place, clean, reserved

    def assign(self, names: Iterable[str]) -> None:
        """Among names that appear together, one that needs no change keeps its spelling."""
        new = [name for name in names if name not in self]
        for name in sorted(new, key=lambda name: self._clean(name) != name):
            self.__missing__(name)

    def replace(self, pairs: Iterable[tuple[str, str]]) -> None:
        self.clear()
        self.update(pairs)

    def __missing__(self, name: str) -> str:
        tag, taken = self._clean(name), {*self.values(), *self._reserved}
        if tag in taken:
            tag = next(f"{tag}_{n}" for n in count(2) if f"{tag}_{n}" not in taken)
            _log.info(
                "%s shows %r as %s, to keep it apart from a similar name.", self._place, name, tag
            )
        self[name] = tag
        return tag
