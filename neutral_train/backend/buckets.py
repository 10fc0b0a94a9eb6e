"""Groups arrays, so that one collective serves many."""

from collections.abc import Hashable, Iterable
from typing import TypeVar

Item = TypeVar("Item")

_MOST_ELEMENTS = 2**23  # 32 MB of float32.


def in_buckets(entries: Iterable[tuple[Item, Hashable, int]]) -> list[list[Item]]:
    """Take (item, kind, number of elements). A bucket holds one kind, in the order given."""
    buckets: list[list[Item]] = []
    filling: dict[Hashable, tuple[list[Item], int]] = {}
    for item, kind, size in entries:
        bucket, filled = filling.get(kind, ([], 0))
        if not bucket or filled + size > _MOST_ELEMENTS:
            bucket, filled = [], 0
            buckets.append(bucket)
        bucket.append(item)
        filling[kind] = (bucket, filled + size)
    return buckets
