"""Writes the JSON files of `evaluate` and `predict`."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from neutral_train.utils.files import write_text, writing

_VERSION = 1


def write_json(path: Path, content: Mapping[str, Any]) -> None:
    with writing(path):
        text = json.dumps({"format_version": _VERSION, **content}, indent=1, allow_nan=False)
        write_text(path, f"{text}\n")
