"""Which weight of one model is which of another."""

import numbers
import os
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from neutral_train.config.yaml_file import Document, dump, read_document
from neutral_train.errors import ConfigError, UsageError
from neutral_train.utils.checks import suggestion, type_name
from neutral_train.utils.files import StrPath, write_text, writing

WeightMapLike = Mapping[str, str] | StrPath | None

VERSION = 1
_KEYS = ("format_version", "pairs", "filled", "ignored", "notes")
_HEADER = """\
# A neutral_train weight map. Edit it freely.
# pairs: a name in the first model, and its name in the second. Whole layers may be paired too.
# filled: weights of the second that get a constant. ignored: weights of the first that go nowhere.
"""


@dataclass(eq=True, repr=False)
class WeightMap(Mapping[str, str]):
    """Says which weight of one model is which of another. It reads like the dict `pairs`.

    `nt.parity.transfer` returns one, and `transfer`, `compare` and `Trainer.load_checkpoint` take
    one as `weight_map`. It prints as YAML.

    Attributes:
        pairs: From names in the first model to names in the second, of weights or of whole layers.
            "name#0/3" is the first third of an array, along its first axis.
        filled: Weights of the second model that get a constant, and that constant.
        ignored: Weights of the first model that go nowhere.
        notes: Remarks on how the pairs were found. They do not count for equality.

    Example:
        >>> WeightMap({"0.gamma": "norm.weight"})["0.gamma"]
        'norm.weight'
    """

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
        sections = {key: value for key, value in vars(self).items() if value or key == "pairs"}
        return dump({"format_version": VERSION, **sections})

    def save(self, path: StrPath) -> None:
        """Write the map as YAML that can be edited.

        Args:
            path: The file to write.
        """
        with writing(Path(path)):
            write_text(Path(path), _HEADER + repr(self))

    @classmethod
    def load(cls, path: StrPath) -> "WeightMap":
        """Read a map that `save` wrote, or one of your own in that form.

        Args:
            path: The YAML file.

        Returns:
            The map.

        Raises:
            ConfigError: The file is missing or is no valid weight map.
        """
        if not Path(path).is_file():
            raise ConfigError(f"There is no weight map at {path}. WeightMap.save writes one.")
        document = read_document(path)
        data = document.data
        if "pairs" not in data:
            raise ConfigError(f"{path} is no weight map: it has no `pairs:` section.")
        for key in data:
            if key not in _KEYS:
                raise _error(document, f"unknown key {key!r}.{suggestion(key, _KEYS)}", key)
        if str(data.get("format_version", 1)) != str(VERSION):
            problem = f"this neutral_train reads format_version {VERSION}. Upgrade neutral_train."
            raise _error(document, problem, "format_version")
        pairs, filled = _section(document, "pairs", dict), _section(document, "filled", dict)
        for name, value in pairs.items():
            if not isinstance(value, (str, int, float)):
                problem = f"{name} needs one name. Or list it under `ignored:`."
                raise _error(document, problem, "pairs", name)
        for name, value in filled.items():
            if not isinstance(value, numbers.Real):
                raise _error(document, f"{name} needs a number.", "filled", name)
        # As typed: the layer 1.10 is not the number 1.1.
        spellings = document.spellings.items()
        typed = {keys[1]: text for keys, text in spellings if keys[0] == "pairs" and keys[1:]}
        ignored, notes = (
            [str(each) for each in _section(document, key, list)] for key in _KEYS[3:]
        )
        return cls(typed, {str(k): float(v) for k, v in filled.items()}, ignored, notes)


def _error(document: Document, problem: str, *keys: object) -> ConfigError:
    return ConfigError(f"{document.where(tuple(map(str, keys)))}: {problem}")


def _section(document: Document, key: str, kind: type) -> Any:
    value = document.data.get(key) or kind()
    form = "`name: value` lines" if kind is dict else "a list"
    if not isinstance(value, kind):
        raise _error(document, f"{key} must hold {form}.", key)
    return value


def as_weight_map(given: WeightMapLike) -> WeightMap:
    if isinstance(given, WeightMap):
        return given
    if isinstance(given, (str, os.PathLike)):
        return WeightMap.load(given)
    if given is None or isinstance(given, Mapping):
        return WeightMap({str(k): str(v) for k, v in (given or {}).items()})
    raise UsageError(f"weight_map must be a WeightMap, its file or a dict, not {type_name(given)}.")
