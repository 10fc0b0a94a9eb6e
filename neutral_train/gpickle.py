"""Gzipped pickle. Loading a pickle can run code, so open only files that you trust."""

import gzip
import pickle
from pathlib import Path
from typing import Any

from neutral_train.utils.files import StrPath, atomic_write

__all__ = ["dump", "dumps", "load", "loads"]


def dump(data: Any, filename: StrPath, compresslevel: int = 9, protocol: int = 4) -> None:
    """Write `data` to `filename`. If that fails, an existing file is left as it was."""
    with (
        atomic_write(Path(filename)) as partial,
        partial.open("wb") as raw,
        gzip.GzipFile("", "wb", compresslevel, raw) as file,
    ):
        pickle.dump(data, file, protocol)


def load(filename: StrPath) -> Any:
    with gzip.open(filename, "rb") as file:
        return pickle.load(file)


def dumps(data: Any, compresslevel: int = 9, protocol: int = 4) -> bytes:
    return gzip.compress(pickle.dumps(data, protocol), compresslevel)


def loads(data: bytes) -> Any:
    return pickle.loads(gzip.decompress(data))
