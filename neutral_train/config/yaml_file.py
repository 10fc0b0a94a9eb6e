"""Reads YAML as people save it, and remembers the line of every entry."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from neutral_train.errors import ConfigError
from neutral_train.utils.files import StrPath
from neutral_train.utils.limits import MOST_CONFIG_BYTES

KeyPath = tuple[Any, ...]


@dataclass
class Document:
    """A YAML file's mapping, with what it takes to point at an entry in a message."""

    path: str
    data: dict[Any, Any]
    lines: dict[KeyPath, int] = field(default_factory=dict)
    spellings: dict[KeyPath, str] = field(default_factory=dict)  # Scalars as they were typed.
    first_line: str = ""

    def where(self, keys: KeyPath) -> str:
        """Return "file, line N" for the entry at `keys`, or for its nearest parent."""
        while keys and keys not in self.lines:
            keys = keys[:-1]
        return f"{self.path}, line {self.lines[keys]}" if keys else self.path


def read_document(path: StrPath) -> Document:
    """Read a file whose top level is a mapping. An empty file is an empty mapping."""
    from neutral_train.config.yaml_parser import parse_document

    try:
        with Path(path).open("rb") as file:
            raw = file.read(MOST_CONFIG_BYTES + 1)
    except OSError as error:
        raise ConfigError(f"Cannot read the config file {path}: {error.strerror}.") from None
    if len(raw) > MOST_CONFIG_BYTES:
        raise ConfigError(
            f"{path} has over {MOST_CONFIG_BYTES // 2**20} MB, the limit for a config."
        )
    return parse_document(raw, str(path))


def dump(data: Any) -> str:
    """Return the YAML text that `read_document` reads as `data`."""
    from neutral_train.config.yaml_parser import to_text

    return to_text(data)
