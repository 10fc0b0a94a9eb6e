"""Compares two nested descriptions."""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

from neutral_train.utils.checksum import agree, is_checksum


class Difference(NamedTuple):
    path: tuple[str, ...]
    before: Any
    now: Any


def differences(before: Any, now: Any, path: tuple[str, ...] = ()) -> list[Difference]:
    """A key that only one side has could not be read on the other, and is no difference."""
    if is_checksum(before) and is_checksum(now):
        return [] if agree(before, now) else [Difference(path, before, now)]
    if isinstance(before, Mapping) and isinstance(now, Mapping):
        pairs = [(key, value, now[key]) for key, value in before.items() if key in now]
    elif isinstance(before, list) and isinstance(now, list) and len(before) == len(now):
        pairs = [(str(n), *pair) for n, pair in enumerate(zip(before, now, strict=True))]
    else:
        return [] if _is_same(before, now) else [Difference(path, before, now)]
    return [found for key, old, new in pairs for found in differences(old, new, (*path, key))]


def _is_same(before: Any, now: Any) -> bool:
    if isinstance(before, float) and isinstance(now, float):  # One may have been in float32.
        return math.isclose(before, now, rel_tol=1e-6) or (before != before and now != now)
    return bool(before == now)
