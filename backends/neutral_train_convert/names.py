"""Python names for what a graph names. Only ASCII letters and digits of those survive."""

import builtins
import itertools
import keyword
import os
import re
import unicodedata
from collections.abc import Collection, Iterable, Mapping, Sequence

from torch import nn

_ROLE = re.compile(
    r"(^|[._])((?:[lr]\d+_)?[ih]2h_|deformable_conv_)?(weight|bias|gamma|beta|alpha|(running|moving)_(mean|var))$"
)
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
    plain = re.sub(r"\b([a-z]\w*)\.(?=\1\b)", "", plain)  # "features.features.0"
    name = "_".join(re.findall("[a-z0-9]+", plain))[-_LONGEST:].lstrip("_")
    return name if name[:1].isalpha() else f"{fallback}{name}"


def kind_word(kind: type) -> str:
    words = (word for part, word in _KINDS.items() if part in kind.__name__)
    return next(words, identifier(kind.__name__, "layer"))


class Namespace:
    """Hands out names that are free."""

    def __init__(self, taken: Iterable[str]) -> None:
        self._taken = {*taken, *keyword.kwlist}

    @classmethod
    def of_a_module(cls) -> "Namespace":
        return cls(dir(nn.Module()))

    @classmethod
    def of_a_function(cls, helpers: Iterable[str]) -> "Namespace":
        return cls([*dir(builtins), *helpers, "self", "torch", "nn", "F", "l", "inf", "nan"])

    def claim(self, wanted: str, numbered: bool = False) -> str:
        joint = "_" if wanted[-1].isdigit() else ""
        options = (f"{wanted}{joint}{n}" for n in itertools.count(1 if numbered else 2))
        name = next(
            n for n in itertools.chain([wanted] * (not numbered), options) if n not in self._taken
        )
        self._taken.add(name)
        return name


class Labels:
    """Finds what the weights of a layer, or of a block, are called together."""

    def __init__(self, weights: Collection[str], known_as: Mapping[str, Sequence[str]]) -> None:
        self._names = {name: known_as.get(name, [name])[0] for name in weights}
        # Gluon starts an exported name with the net's class and a counter.
        prefix = re.match(r"[^_]*\d_", os.path.commonprefix(list(self._names.values())))  # noqa: RUF071
        is_whole_layer = len({_ROLE.sub("", name) for name in self._names.values()}) == 1
        self._skipped = prefix.end() if prefix and not known_as and not is_whole_layer else 0

    def of_weight(self, weight: str) -> str:
        return self._names[weight][self._skipped :]

    def shared_by(self, weights: Iterable[str]) -> str:
        paths = [
            re.findall("[^._]+[._]?", f"{_ROLE.sub('', self.of_weight(name))}.") for name in weights
        ]
        common = itertools.takewhile(lambda parts: len(set(parts)) == 1, zip(*paths, strict=False))
        return "".join(parts[0] for parts in common).rstrip("._")
