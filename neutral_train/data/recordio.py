"""MXNet's RecordIO format.

A record is one or more parts: a magic number, three bits that say which part it is, 29 bits of
length, the bytes, and padding to four. A record is split wherever it holds the magic number.
"""

import os
import struct
from collections.abc import Iterator
from typing import IO, NamedTuple

import numpy as np
from numpy.typing import NDArray

from neutral_train.errors import DataError

_MAGIC = struct.pack("<I", 0xCED7230A)
_PART = struct.Struct("<4sI")
_WHOLE, _FIRST, _MIDDLE, _LAST = range(4)
_HEADER = struct.Struct("<IfQQ")  # The number of labels that follow, or else the label; two ids.
TABLE_ENTRY_BYTES = _HEADER.size + 8


class Labelled(NamedTuple):
    """A record that `mx.recordio.pack` has made."""

    label: np.float32 | NDArray[np.float32]
    content: bytes


def damage(file: IO[bytes], offset: int, what: str) -> DataError:
    return DataError(
        f"{file.name} is damaged at byte {offset}: {what}. Copy it again, with its .idx file."
    )


def _parts(file: IO[bytes], offset: int, size: int) -> Iterator[tuple[int, int]]:
    """Yield where each part's bytes start, and how many there are."""
    allowed = (_WHOLE, _FIRST)
    while True:
        file.seek(offset)
        if len(head := file.read(_PART.size)) < _PART.size:
            raise damage(file, offset, f"the file is cut short, at {size} bytes")
        magic, word = _PART.unpack(head)
        kind, length = word >> 29, word & (2**29 - 1)
        if magic != _MAGIC or kind not in allowed:
            raise damage(file, offset, "a record should start there, but does not")
        if offset + _PART.size + length > size:
            raise damage(file, offset, f"that record is cut short, as the file has {size} bytes")
        yield offset + _PART.size, length
        if kind in (_WHOLE, _LAST):
            return
        offset, allowed = _padded(offset + _PART.size + length), (_MIDDLE, _LAST)


def _padded(offset: int) -> int:
    return offset + -offset % 4


def size_of(file: IO[bytes]) -> int:
    return os.fstat(file.fileno()).st_size


def end_of(file: IO[bytes], offset: int, size: int) -> int:
    *_, (start, length) = _parts(file, offset, size)
    return _padded(start + length)


def offsets(file: IO[bytes]) -> Iterator[int]:
    offset, size = 0, size_of(file)
    while offset < size:
        yield offset
        offset = end_of(file, offset, size)


def read(file: IO[bytes], offset: int) -> bytes:
    return _MAGIC.join([file.read(length) for _, length in _parts(file, offset, size_of(file))])


def unpack(record: bytes) -> Labelled | None:
    """Return None if the record is too short for the labels that it announces."""
    count, label, *_ = _HEADER.unpack_from(record.ljust(_HEADER.size, b"\0"))
    if len(record) < (start := _HEADER.size + 4 * count):
        return None
    labels = np.frombuffer(record, "<f4", count, _HEADER.size).copy()
    return Labelled(labels if count else np.float32(label), record[start:])


def is_table_entry(record: bytes) -> bool:
    """InsightFace lists its ranges of images in records with two labels and no content."""
    return len(record) == TABLE_ENTRY_BYTES and _HEADER.unpack_from(record)[0] == 2
