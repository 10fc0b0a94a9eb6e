"""The tags that names get in TensorBoard."""

import logging
import re
from collections.abc import Iterable
from itertools import count

_log = logging.getLogger("neutral_train")


def plain_tag(name: str) -> str:
    """Return `name` without the characters that tensorboardX would replace."""
    return re.sub(r"[^\w/.-]", "_", name).lstrip("/")


class Tags(dict[str, str]):
    """Gives each name a tag of its own when it is first asked for.

    >>> tags = Tags()
    >>> tags.assign(["red cell", "red_cell", "white cell"])
    >>> tags
    {'red_cell': 'red_cell', 'red cell': 'red_cell_2', 'white cell': 'white_cell'}
    """

    def assign(self, names: Iterable[str]) -> None:
        """Among names that appear together, one that needs no change keeps its spelling."""
        new = [name for name in names if name not in self]
        for name in sorted(new, key=lambda name: plain_tag(name) != name):
            self.__missing__(name)

    def __missing__(self, name: str) -> str:
        tag, taken = plain_tag(name), set(self.values())
        if tag in taken:
            tag = next(f"{tag}_{n}" for n in count(2) if f"{tag}_{n}" not in taken)
            _log.info(
                "TensorBoard shows %r as %s, to keep it apart from a similar name.", name, tag
            )
        self[name] = tag
        return tag
