"""Reads the numbers and flags of annotation files."""

import math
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


def positive(value: Any) -> float | None:
    """Tools leave a size or an area out, or write 0. The image and the box know their own."""
    try:
        return max(number(value, ""), 0) or None
    except DataError:
        return None


def stated_size(height: Any, width: Any) -> tuple[float, float] | None:
    height, width = positive(height), positive(width)
    return (height, width) if height and width else None
