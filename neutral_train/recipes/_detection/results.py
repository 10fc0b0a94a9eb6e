"""Writes the JSON files of `evaluate` and `predict`."""

import json
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from neutral_train._files import write_text
from neutral_train.errors import UsageError

_VERSION = 1


@contextmanager
def writing(path: Path) -> Iterator[None]:
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        yield
    except OSError as error:
        raise UsageError(f"Cannot write {path}: {error.strerror}. Choose another place.") from None


def write_json(path: Path, content: Mapping[str, Any]) -> None:
    with writing(path):
        text = json.dumps({"format_version": _VERSION, **content}, indent=1, allow_nan=False)
        write_text(path, f"{text}\n")
