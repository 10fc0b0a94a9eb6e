"""Reads the bytes, numbers and flags of annotation files."""

import math
from pathlib import Path
from typing import Any

from neutral_train.errors import DataError


def number(value: Any, what: str) -> float:
    try:
        if not isinstance(value, bool) and "_" not in str(value) and math.isfinite(float(value)):
            return float(value)
    except (TypeError, ValueError, OverflowError):
        pass
    if value in (None, ""):
        raise DataError(f"{what} is missing.")
    hint = " Write decimals with a point." if isinstance(value, str) and "," in value else ""
    raise DataError(f"{what} is {value!r:.40}, which is no number.{hint}")


def flag(value: Any, what: str) -> bool:
    word = str(value).strip().lower()
    if word in ("1", "1.0", "true", "yes"):
        return True
    if word in ("", "0", "0.0", "false", "no", "none", "unspecified"):
        return False
    raise DataError(f"{what} is {value!r:.40}, but must be 0 or 1.")


def claimed_size(height: Any, width: Any) -> tuple[float, float] | None:
    """Tools leave the size out, or write 0. The image knows its own."""
    try:
        size = number(height, "height"), number(width, "width")
    except DataError:
        return None
    return size if min(size) > 0 else None


def read_bytes(path: Path) -> bytes:
    try:
        return path.read_bytes()
    except OSError as error:
        raise DataError(f"cannot be read ({error.strerror}).") from None
