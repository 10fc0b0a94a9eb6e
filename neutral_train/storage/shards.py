"""Sharded arrays in a file: it holds each whole, and a rank keeps only its part."""

import json
import math
import re
import struct
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
from numpy.typing import NDArray

from neutral_train.backend.contracts import Arrays, Model, Shard

Gather = Callable[[str], NDArray[Any]]  # Puts together the array with this key.
Keep = Callable[[str, NDArray[Any]], Any]  # What to hold of an array that has been read.

# How a weight's name shows in a key: alone, in the model, in an optimizer's slots, or averaged.
_NAME_IN_KEY = re.compile(
    r"optimizer[^/]*/parameters/(.+)/[^/]+|(?:model/|hooks/.+/averages/)?(.+)"
)
_TYPES = {"bool": "BOOL", "bfloat16": "BF16"}


def keep_whole(key: str, array: NDArray[Any]) -> Any:
    return array


def keep_own_part(model: Model, arrays: Arrays) -> Keep:
    """What belongs to a sharded weight, and has its shape, is cut as that weight is."""
    if not model.is_sharded:
        return keep_whole
    weights = model.state() | {name: each.native for name, each in model.parameters().items()}

    def keep(key: str, array: NDArray[Any]) -> Any:
        names = _NAME_IN_KEY.fullmatch(key)
        weight = weights.get(names[1] or names[2]) if names else None
        return part_like(weight, array, arrays) or array

    return keep


def part_like(weight: Any, whole: NDArray[Any], arrays: Arrays) -> Shard | None:
    fits = arrays.is_array(weight) and tuple(weight.shape) == whole.shape
    region = arrays.region_of(weight) if fits else None
    return None if region is None else Shard(whole[region].copy(), region, weight)


def write_in_turn(
    path: Path,
    arrays: Mapping[str, Any],
    gather: Gather,
    metadata: dict[str, str],
    checksum: Callable[[Iterable[tuple[str, NDArray[Any]]]], str],
) -> None:
    """Write safetensors with one whole array in memory at a time. The library needs all at once.

    `checksum` is given the arrays in the order of their keys, and its result goes in the header.
    """
    entries, end = dict[str, Any](), 0
    for key in sorted(arrays, key=lambda key: -arrays[key].dtype.itemsize):  # So all are aligned.
        dtype, shape, start = arrays[key].dtype, arrays[key].shape, end
        end += math.prod(shape) * dtype.itemsize
        kind = _TYPES.get(dtype.name, f"{dtype.kind.upper()}{dtype.itemsize * 8}")
        entries[key] = {"dtype": kind, "shape": shape, "data_offsets": (start, end)}

    def header(crc32: str) -> bytes:
        text = json.dumps({"__metadata__": metadata | {"crc32": crc32}, **entries}).encode()
        text += b" " * (-len(text) % 8)
        return struct.pack("<Q", len(text)) + text

    def written(file: BinaryIO, offset: int) -> Iterator[tuple[str, NDArray[Any]]]:
        for key in sorted(arrays):
            whole = gather(key) if isinstance(arrays[key], Shard) else arrays[key]
            file.seek(offset + entries[key]["data_offsets"][0])
            file.write(whole.reshape(-1).view(np.uint8).data)
            yield key, whole

    with path.open("wb") as file:
        crc32 = checksum(written(file, len(header("0" * 8))))
        file.seek(0)
        file.write(header(crc32))
