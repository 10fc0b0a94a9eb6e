"""The files that the commands write."""

import json
import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from PIL.Image import Image

from neutral_train.utils.files import write_text, writing
from neutral_train.utils.nested import map_leaves

_VERSION = 1


def write_json(path: Path, content: Mapping[str, Any]) -> None:
    """JSON has no NaN or infinity, so those are written as null."""
    plain = map_leaves(
        lambda x: None if isinstance(x, float) and not math.isfinite(x) else x, content
    )
    with writing(path):
        write_text(path, json.dumps({"format_version": _VERSION, **plain}, indent=1) + "\n")


def save_pictures(pictures: Mapping[str, Image], folder: Path) -> list[Path]:
    paths = [folder / f"{name}.png" for name in pictures]
    for path, picture in zip(paths, pictures.values(), strict=True):
        with writing(path):
            picture.save(path)
    return paths
