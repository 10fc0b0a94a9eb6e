"""Keeps a run's settings in its folder."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from neutral_train.config.yaml_file import dump
from neutral_train.utils.files import unused_path, write_text

FILE_NAME = "run_settings.yaml"  # A script may keep a config.yaml of its own in the folder.


def save(path: Path, settings: Mapping[str, Any], replaces: bool) -> None:
    """A different older file is kept beside the new one."""
    text = dump(dict(settings))
    if path.exists():
        if not replaces or path.read_bytes() == text.encode():
            return
        path.rename(unused_path(path))
    write_text(path, text)


def versions_of(path: Path) -> list[Path]:
    return [*path.parent.glob(path.name), *path.parent.glob(f"{path.stem}.[0-9]*{path.suffix}")]
