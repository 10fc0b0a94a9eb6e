"""Reads the three layouts of a `torch.save` file, without PyTorch.

Each reader returns what was saved, with a `LazyTensor` for each tensor and a `PickleStub` for any
other object.
"""

import io
import struct
import tarfile
import zipfile
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import IO, Any

from neutral_train.errors import CheckpointError
from neutral_train.weights.dtypes import UnreadableArray
from neutral_train.weights.pth_pickle import unpickle
from neutral_train.weights.pth_tensors import LazyStorage, LazyTensor

_STREAM_MAGIC = 0x1950A86A20F9469CFC6C


def reader_for(start: bytes) -> Callable[[Path], Any] | None:
    """Tell the layout from a file's first 512 bytes."""
    if start.startswith(b"PK"):
        return _read_zip
    if start.startswith(b"\x80"):
        return _read_stream
    return _read_tar if start[257:262] == b"ustar" else None


def _read_zip(path: Path) -> Any:
    """Since PyTorch 1.6: a pickle, and a record for each storage."""
    with zipfile.ZipFile(path) as archive:
        records = {record.filename: record for record in archive.infolist()}
    index = next((name for name in records if name.endswith("/data.pkl")), None)
    if index is None:
        raise CheckpointError(f"{path} is a zip file, but not one from torch.save. Unpack it.")
    folder = index.removesuffix("data.pkl")
    if f"{folder}constants.pkl" in records:
        raise CheckpointError(
            f"{path} is a TorchScript archive. Load it with torch.jit.load, and pass its "
            "state_dict() instead."
        )
    if not any(record.CRC for record in records.values()):  # set_crc32_options(False)
        for record in records.values():
            del record.CRC  # zipfile checks only the records that have one.

    @cache  # Many tensors may share a storage.
    def read(name: str) -> bytes:
        record = records[folder + name]
        if record.file_size and getattr(record, "CRC", None) == 0:
            raise UnreadableArray(
                "was saved under skip_data, so it has no values. Save it without."
            )
        with zipfile.ZipFile(path) as archive:
            return archive.read(record)

    is_big_endian = f"{folder}byteorder" in records and read("byteorder") == b"big"

    def storage(identity: Any) -> LazyStorage:
        _, kind, key, *_ = identity
        return LazyStorage(kind.__name__, lambda: read(f"data/{key}"), is_big_endian)

    return unpickle(io.BytesIO(read("data.pkl")), storage)


def _read_stream(path: Path) -> Any:
    """Before 1.6: five pickles, then the storages, which are little-endian on any machine."""
    storages: dict[str, LazyStorage] = {}
    contents: dict[str, bytes] = {}

    def resolve(identity: Any) -> Any:
        if identity[0] == "module":  # Its class, with the source code.
            return identity[1]
        _, kind, key, _, _, view = identity
        whole = storages.setdefault(key, LazyStorage(kind.__name__, lambda: contents[key]))
        return whole.part(*view[1:]) if view else whole

    with path.open("rb") as file:
        if unpickle(file) != _STREAM_MAGIC:
            raise CheckpointError(f"{path} is a pickle, but not one from torch.save.")
        _, _, saved, keys = (unpickle(file, resolve) for _ in range(4))
        for key in keys:
            contents[key] = _content(file, storages[key].itemsize, path)
    return saved


def _read_tar(path: Path) -> Any:
    """The first layout: the storages, the tensors over them, and a pickle that names those."""
    with tarfile.open(path, "r:") as archive:
        files = {each.name: archive.extractfile(each) for each in archive if each.isfile()}
        storages, tensors, saved = (files.get(name) for name in ("storages", "tensors", "pickle"))
        if not (storages and tensors and saved):
            if "sys_info" in files:
                raise EOFError("it ends before its last part")
            raise CheckpointError(f"{path} is a tar file, but not one from torch.save. Unpack it.")
        found: dict[int, Any] = {}
        for _ in range(unpickle(storages)):
            key, _, kind = unpickle(storages)
            found[key] = _next_storage(storages, kind.__name__, path)
        for key, whole, offset, count in unpickle(storages):
            found[key] = found[whole].part(offset, count)
        make = type("_rebuild_tensor", (LazyTensor,), {})
        for _ in range(unpickle(tensors)):
            key, storage, _ = unpickle(tensors)
            (rank,) = struct.unpack("<i4x", tensors.read(8))
            *sizes, offset = struct.unpack(f"<{2 * rank + 1}q", _take(tensors, 16 * rank + 8, path))
            found[key] = make(found[storage], offset, sizes[:rank], sizes[rank:])
        # A tuple stands for a module's class.
        return unpickle(saved, lambda key: key[0] if isinstance(key, tuple) else found[int(key)])


def _next_storage(file: IO[bytes], kind: str, path: Path) -> LazyStorage:
    storage = LazyStorage(kind, lambda: content)
    content: bytes = _content(file, storage.itemsize, path)
    return storage


def _content(file: IO[bytes], itemsize: int, path: Path) -> bytes:
    (count,) = struct.unpack("<Q", _take(file, 8, path))
    return _take(file, count * itemsize, path)


def _take(file: IO[bytes], size: int, path: Path) -> bytes:
    if not 0 <= size <= path.stat().st_size or len(content := file.read(size)) < size:
        raise EOFError("it ends before its last array does")
    return content
