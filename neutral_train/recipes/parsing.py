"""Reads the numbers, flags, JSON and lines of annotation files."""

import json
import math
from collections import Counter
from collections.abc import Sequence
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


def positive(value: Any) -> float | None:
    """Tools leave a size or an area out, or write 0. The image and the box know their own."""
    try:
        return max(number(value, ""), 0) or None
    except DataError:
        return None


def stated_size(height: Any, width: Any) -> tuple[float, float] | None:
    height, width = positive(height), positive(width)
    return (height, width) if height and width else None


def parse_json(raw: bytes) -> Any:
    try:
        return json.loads(raw, object_pairs_hook=_without_repeats)
    except (DataError, UnicodeDecodeError):
        raise
    except (ValueError, RecursionError) as error:
        raise DataError(f"is not valid JSON ({error}).") from None


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    entry = dict(pairs)
    if len(entry) < len(pairs):
        [(key, _)] = Counter(key for key, _ in pairs).most_common(1)
        raise DataError(f"has the key {key!r} twice in one object.")
    return entry


def around(coordinates: Sequence[Any]) -> tuple[float, ...]:
    """Return the box around the points x1, y1, x2, y2 and so on."""
    values = [number(each, "a corner") for each in coordinates]
    xs, ys = values[::2], values[1::2] or [0]
    return min(xs), min(ys), max(xs), max(ys)


def from_centre(x: float, y: float, width: float, height: float) -> tuple[float, ...]:
    return x - width / 2, y - height / 2, x + width / 2, y + height / 2


def lines_of(file: Path) -> list[tuple[int, str]]:
    """Return those that are not blank, with their numbers."""
    lines = enumerate(file.read_bytes().decode("utf-8-sig").splitlines(), 1)
    return [(count, line) for count, line in lines if line.strip()]
