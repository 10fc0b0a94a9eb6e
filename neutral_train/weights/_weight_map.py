"""Which weight of one model is which of another."""

import numbers
import os
import re
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from neutral_train._checks import suggestion, type_name
from neutral_train._files import StrPath, write_text
from neutral_train._loss_shapes import squeezed
from neutral_train._weight_names import common_name
from neutral_train._yaml import Document, dump, read_document
from neutral_train.backend.contracts import Shape
from neutral_train.errors import ConfigError, PairingError, UsageError

VERSION = 1
_KEYS = ("format_version", "pairs", "filled", "ignored", "notes")
_PART = re.compile(r"(.+)#(\d+)/(\d+)")
_HEADER = """\
# A neutral_train weight map. Edit it freely.
# pairs: a name in the first model, and its name in the second. Whole layers may be paired too.
# filled: weights of the second that get a constant. ignored: weights of the first that go nowhere.
"""

Weights = dict[str, NDArray[Any]]


@dataclass(eq=True, repr=False)
class WeightMap(Mapping[str, str]):
    """Maps names in one model to names in another. "name#0/3" is the first third of an array."""

    pairs: dict[str, str] = field(default_factory=dict)
    filled: dict[str, float] = field(default_factory=dict)
    ignored: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list, compare=False)

    def __getitem__(self, name: str) -> str:
        return self.pairs[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self.pairs)

    def __len__(self) -> int:
        return len(self.pairs)

    def __repr__(self) -> str:
        return dump(
            {
                "format_version": VERSION,
                **{k: v for k, v in vars(self).items() if v or k == "pairs"},
            }
        )

    def save(self, path: StrPath) -> None:
        try:
            write_text(Path(path), _HEADER + repr(self))
        except OSError as error:
            raise UsageError(f"Cannot write {path}: {error.strerror}.") from error

    @classmethod
    def load(cls, path: StrPath) -> "WeightMap":
        if not Path(path).is_file():
            raise ConfigError(f"There is no weight map at {path}. WeightMap.save writes one.")
        document = read_document(path)
        data = document.data
        if "pairs" not in data:
            raise ConfigError(f"{path} is no weight map: it has no `pairs:` section.")
        for key in data:
            _require(
                document, (key,), key in _KEYS, f"unknown key {key!r}.{suggestion(key, _KEYS)}"
            )
        problem = f"this neutral_train reads format_version {VERSION}. Upgrade neutral_train."
        _require(
            document,
            ("format_version",),
            str(data.get("format_version", 1)) == str(VERSION),
            problem,
        )
        pairs, filled = _section(document, "pairs", dict), _section(document, "filled", dict)
        for name, value in pairs.items():
            is_name = isinstance(value, (str, int, float))
            _require(
                document,
                ("pairs", name),
                is_name,
                f"{name} needs one name. Or list it under `ignored:`.",
            )
        for name, value in filled.items():
            _require(
                document,
                ("filled", name),
                isinstance(value, numbers.Real),
                f"{name} needs a number.",
            )
        # As typed: the layer 1.10 is not the number 1.1.
        typed = [
            (keys[1], text)
            for keys, text in document.spellings.items()
            if keys[0] == "pairs" and keys[1:]
        ]
        ignored, notes = (
            [str(each) for each in _section(document, key, list)] for key in _KEYS[3:]
        )
        return cls(dict(typed), {str(k): float(v) for k, v in filled.items()}, ignored, notes)


def _require(document: Document, keys: tuple[Any, ...], holds: bool, problem: str) -> None:
    if not holds:
        raise ConfigError(f"{document.where(tuple(map(str, keys)))}: {problem}")


def _section(document: Document, key: str, kind: type) -> Any:
    value = document.data.get(key) or kind()
    form = "`name: value` lines" if kind is dict else "a list"
    _require(document, (key,), isinstance(value, kind), f"{key} must hold {form}.")
    return value


def as_weight_map(given: Any) -> WeightMap:
    if isinstance(given, (str, os.PathLike)):
        return WeightMap.load(given)
    if not (given is None or isinstance(given, Mapping)):
        raise UsageError(
            f"weight_map must be a WeightMap, its file or a dict, not {type_name(given)}."
        )
    return (
        given
        if isinstance(given, WeightMap)
        else WeightMap({str(k): str(v) for k, v in (given or {}).items()})
    )


def whole_name(name: str) -> str:
    return match[1] if (match := _PART.fullmatch(name)) else name


def resolved(given: WeightMap, sources: Collection[str], targets: Collection[str]) -> WeightMap:
    """Turn the map round if it was made the other way, and spell paired layers out."""

    def count(names: Collection[str], among: Collection[str]) -> int:
        return sum(bool(_under(whole_name(name), among)) for name in names)

    firsts, seconds = list(given), list(given.values())
    if count(seconds, sources) + count(firsts, targets) > count(firsts, sources) + count(
        seconds, targets
    ):
        given = WeightMap(dict(zip(seconds, firsts, strict=True)))
    pairs: dict[str, str] = {}
    for first, second in sorted(given.items(), key=lambda pair: len(pair[0])):  # The longest wins.
        for name, among, side in ((first, sources, "first"), (second, targets, "second")):
            if not _under(whole_name(name), among):
                hint = suggestion(name, [*among, *(each.rpartition(".")[0] for each in among)])
                raise PairingError(
                    f"The weight map names {name!r}, which the {side} model lacks.{hint}"
                )
        if whole_name(first) in sources:
            pairs[first] = second
            continue
        free = {common_name(name).removeprefix(second): name for name in _under(second, targets)}
        ends = {name: common_name(name).removeprefix(first) for name in _under(first, sources)}
        pairs |= {name: free[end] for name, end in ends.items() if end in free}
    for target in pairs.values():
        if len(rivals := [name for name in pairs if pairs[name] == target]) > 1:
            raise PairingError(f"The weight map sends both {' and '.join(rivals)} to {target}.")
    return WeightMap(pairs, dict(given.filled), list(given.ignored))


def _under(path: str, names: Collection[str]) -> list[str]:
    return [name for name in names if name == path or name.startswith(f"{path}.")]


def carry(
    pairs: Mapping[str, str], values: Mapping[str, Any], shapes: Mapping[str, Shape | None]
) -> Weights:
    """Rename, cut and join `values`. GroupNorm's entries are repeated or merged to fit `shapes`."""
    carried: Weights = {}
    parts: dict[str, dict[int, NDArray[Any]]] = {}
    for source, target in pairs.items():
        if whole_name(source) not in values:
            continue
        array = np.asarray(values[whole_name(source)])
        if match := _PART.fullmatch(source):
            array = np.array_split(array, int(match[3]))[int(match[2])]
        if match := _PART.fullmatch(target):
            parts.setdefault(match[1], {})[int(match[2])] = array
        else:
            carried[target] = _fitted(array, shapes.get(target), source, target)
    return carried | {
        n: np.concatenate([each[k] for k in sorted(each)]) for n, each in parts.items()
    }


def _fitted(array: NDArray[Any], shape: Shape | None, source: str, target: str) -> NDArray[Any]:
    if shape is not None and squeezed(shape) == squeezed(array.shape):
        return array.reshape(shape)
    is_per_group = shape is not None and len(shape) == array.ndim == 1 and shape[0] and array.size
    spellings = {name.rpartition(".")[2] for name in (source, target)}
    if not (shape and is_per_group and spellings in ({"gamma", "weight"}, {"beta", "bias"})):
        return array
    if shape[0] % array.size == 0:
        return np.repeat(array, shape[0] // array.size)
    if array.size % shape[0]:
        return array
    groups = array.reshape(shape[0], -1)
    if (groups != groups[:, :1]).any():
        raise PairingError(
            f"{source} has a value for each of {array.size} channels, but {target} only one for "
            f"each of {shape[0]} groups, as Gluon's GroupNorm does. They differ within a group, so "
            "it cannot hold them. Follow that layer with a scale and a shift for each channel."
        )
    return groups[:, 0]
