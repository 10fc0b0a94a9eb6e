"""Python names for what a graph names. Only ASCII letters and digits of those survive."""

import builtins
import itertools
import keyword
import re
import unicodedata
from collections import Counter
from collections.abc import Iterable, Sequence

from torch import nn

_OF_MODULES = dir(nn.Module())
_LONGEST = 40
_KINDS = {
    "ConvTranspose": "deconv",
    "Conv": "conv",
    "BatchNorm": "bn",
    "Norm": "norm",
    "Pool": "pool",
    "Linear": "fc",
}


def identifier(text: str, fallback: str) -> str:
    plain = unicodedata.normalize("NFKD", text).encode("ascii", "ignore").decode().lower()
    name = "_".join(re.findall("[a-z0-9]+", plain))[-_LONGEST:].lstrip("_")
    return name if name[:1].isalpha() else f"{fallback}{name}"


def class_name(text: str, fallback: str) -> str:
    name = "".join(word[0].upper() + word[1:] for word in re.findall("[A-Za-z0-9]+", text))
    return name[:_LONGEST] if name[:1].isalpha() else fallback


def common_start(names: Sequence[Sequence[str]]) -> Sequence[str]:
    """The words that all the names start with."""
    columns = zip(*names, strict=False)
    return [each[0] for each in itertools.takewhile(lambda each: len(set(each)) == 1, columns)]


def kind_word(kind: type) -> str:
    words = (word for part, word in _KINDS.items() if part in kind.__name__)
    return next(words, identifier(kind.__name__, "layer"))


class Namespace:
    """Hands out names that are free."""

    def __init__(self, taken: Iterable[str]) -> None:
        self._taken = {*taken, *keyword.kwlist}
        self._numbers: dict[str, int] = {}  # The last one tried for each name.

    @classmethod
    def of_a_module(cls, *taken: str) -> "Namespace":
        return cls([*_OF_MODULES, *taken])

    @classmethod
    def of_a_function(cls, helpers: Iterable[str]) -> "Namespace":
        return cls([*dir(builtins), *helpers, "self", "torch", "nn", "F", "l", "n", "inf", "nan"])

    def claim(self, wanted: str, numbered: bool = False) -> str:
        name, joint = wanted, "_" if wanted[-1].isdigit() else ""
        while name in self._taken or (numbered and name == wanted):
            self._numbers[wanted] = self._numbers.get(wanted, not numbered) + 1
            name = f"{wanted}{joint}{self._numbers[wanted]}"
        self._taken.add(name)
        return name

    def claim_all(self, wanted: Sequence[str]) -> list[str]:
        """A name that is wanted several times is numbered from 1."""
        counts = Counter(wanted)
        return [self.claim(name, numbered=counts[name] > 1) for name in wanted]
