"""Gzipped pickle. Loading a pickle can run code, so open only files that you trust."""

import gzip
import pickle
from pathlib import Path
from typing import Any

from neutral_train.utils.files import StrPath, atomic_write

__all__ = ["dump", "dumps", "load", "loads"]


def dump(data: Any, filename: StrPath, compresslevel: int = 9, protocol: int = 4) -> None:
    """Write `data` to `filename`. If that fails, an existing file is left as it was.

    Args:
        data: Anything that pickle takes.
        filename: The file to write. Its folder is made if need be.
        compresslevel: gzip's, from 0 (none) to 9 (smallest).
        protocol: pickle's.
    """
    with (
        atomic_write(Path(filename)) as partial,
        partial.open("wb") as raw,
        gzip.GzipFile("", "wb", compresslevel, raw) as file,
    ):
        pickle.dump(data, file, protocol)


def load(filename: StrPath) -> Any:
    """Return what `dump` wrote.

    Args:
        filename: A file that you trust.
    """
    with gzip.open(filename, "rb") as file:
        return pickle.load(file)


def dumps(data: Any, compresslevel: int = 9, protocol: int = 4) -> bytes:
    """Return `data` as gzipped pickle.

    Args:
        data: Anything that pickle takes.
        compresslevel: gzip's, from 0 (none) to 9 (smallest).
        protocol: pickle's.

    Example:
        >>> loads(dumps({"epoch": 3}))
        {'epoch': 3}
    """
    return gzip.compress(pickle.dumps(data, protocol), compresslevel)


def loads(data: bytes) -> Any:
    """Return what `dumps` was given.

    Args:
        data: Bytes that you trust.
    """
    return pickle.loads(gzip.decompress(data))
