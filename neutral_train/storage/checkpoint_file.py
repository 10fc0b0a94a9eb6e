"""Checksummed safetensors files, with the rest of the state as JSON in their metadata.

The checkpoint is defined here. `container` stores other kinds of file in the same way.
"""

import json
import re
import zlib
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from numpy.typing import NDArray

from neutral_train._version import __version__
from neutral_train.errors import CheckpointError
from neutral_train.storage import nested_state
from neutral_train.storage.shards import Gather, Keep, keep_whole, write_in_turn
from neutral_train.utils.files import atomic_write


class Format(NamedTuple):
    """A kind of file. `noun` and `hint` are for the message about a file of another kind."""

    name: str
    version: int
    noun: str
    hint: str


FORMAT = "neutral_train.checkpoint"
VERSION = 2
_CHECKPOINT = Format(FORMAT, VERSION, "a checkpoint", "For weights alone, use nt.load_weights.")
_HEADER_KEYS = ("sequence", "saved_as", "periodic", "auto_resume", "writer")
_MOST_HEADER_BYTES = 95_000_000
_NUMBERED = re.compile(r"\.iter_\d+(?=(\.[^.]*)?$)")


class DamagedCheckpoint(CheckpointError):
    """The bytes are not those that were written. An older file may still be good."""


class NotACheckpoint(CheckpointError):
    """A sound safetensors file that some other program wrote."""


class WriteFailed(CheckpointError):
    _exit_status = 1


@dataclass(frozen=True)
class Header:
    sequence: int  # The order of saving within a folder, which file times do not survive.
    saved_as: str  # Under any other name the file is a user's copy: neither resumed nor deleted.
    is_periodic: bool  # Retention may delete it.
    auto_resumes: bool
    writer: str = ""  # Tells one Trainer's files from another's.

    def is_own_name(self, name: str) -> bool:
        """The best few change places, so "best.iter_7.safetensors" may be "best.safetensors"."""
        if self.is_periodic:
            return name == self.saved_as
        return _NUMBERED.sub("", name) == _NUMBERED.sub("", self.saved_as)


@dataclass(frozen=True)
class Checkpoint:
    path: Path
    tree: dict[str, Any]
    arrays: nested_state.FlatArrays
    metadata: dict[str, str]

    @property
    def header(self) -> Header:
        return _header(self.metadata)

    def section(self, name: str, to_native: nested_state.ToNative | None = None) -> Any:
        return nested_state.join(self.tree[name], self.arrays, to_native)


def write(
    path: Path, state: Mapping[str, Any], header: Header, gather: Gather | None = None
) -> None:
    tree, arrays = nested_state.split(state)
    metadata = {
        "written_by": f"neutral_train {__version__}",
        "sequence": str(header.sequence),
        "saved_as": header.saved_as,
        "periodic": json.dumps(header.is_periodic),
        "auto_resume": json.dumps(header.auto_resumes),
        "writer": header.writer,
        "state": json.dumps(tree, separators=(",", ":"), allow_nan=False),
    }
    if len(json.dumps(metadata["state"])) + 200 * len(arrays) > _MOST_HEADER_BYTES:
        largest = max(tree, key=lambda part: len(json.dumps(tree[part])))
        raise CheckpointError(
            f"Cannot write {path}: the text, numbers and lists in its {largest} take over 95 MB, "
            "and safetensors allows little more. Keep long series in NumPy arrays."
        )
    metadata["header_crc32"] = _header_checksum(metadata)
    try:
        write_with_checksum(_CHECKPOINT, path, metadata, arrays, gather)
    except OSError as error:
        raise WriteFailed(
            f"Cannot write {path}: {error}. Earlier checkpoints are untouched. Check the disk's "
            "free space and the folder's permissions."
        ) from error


def write_with_checksum(
    kind: Format,
    path: Path,
    metadata: dict[str, str],
    arrays: nested_state.FlatArrays,
    gather: Gather | None = None,
) -> None:
    from safetensors import SafetensorError
    from safetensors.numpy import save_file

    metadata = {"format": kind.name, "format_version": str(kind.version), **metadata}
    try:
        with atomic_write(path) as partial:
            if gather is None:
                save_file(arrays, partial, {**metadata, "crc32": checksum(metadata, arrays)})
            else:
                write_in_turn(
                    partial,
                    arrays,
                    gather,
                    metadata,
                    lambda each: _checksum_in_order(metadata, each),
                )
    except SafetensorError as error:  # Its form of a full disk.
        raise OSError(str(error)) from error


def read_header(path: Path) -> Header:
    with _opened(_CHECKPOINT, path) as (_, metadata):
        return _header(metadata)


def _header_checksum(metadata: Mapping[str, str]) -> str:
    """These decide which file is resumed, and are read without the rest."""
    return checksum({key: metadata[key] for key in _HEADER_KEYS}, {})


def _header(metadata: Mapping[str, str]) -> Header:
    if "writer" in metadata and metadata["header_crc32"] != _header_checksum(metadata):
        raise ValueError("its header's checksum does not match")
    is_periodic, auto_resumes = (metadata[key] == "true" for key in ("periodic", "auto_resume"))
    sequence, name = int(metadata["sequence"]), metadata["saved_as"]
    return Header(sequence, name, is_periodic, auto_resumes, metadata.get("writer", ""))


def read(path: Path, only: tuple[str, ...] = ("",), keep: Keep = keep_whole) -> Checkpoint:
    """Check the whole file, and keep the arrays whose keys start with one of `only`."""
    return Checkpoint(path, *read_with_checksum(_CHECKPOINT, path, only, keep))


def read_again(path: Path, keys: Iterable[str]) -> Iterator[NDArray[Any]]:
    """Yield whole arrays of a file that has been checked, one at a time."""
    with _opened(_CHECKPOINT, path) as (file, _):
        yield from map(file.get_tensor, keys)


def read_outline(path: Path) -> Checkpoint:
    """Read all but the arrays, and so without the check of the whole file."""
    with _opened(_CHECKPOINT, path) as (_, metadata):
        _header(metadata)
        return Checkpoint(path, json.loads(metadata.pop("state")), {}, metadata)


def read_with_checksum(
    kind: Format, path: Path, only: tuple[str, ...] = ("",), keep: Keep = keep_whole
) -> tuple[dict[str, Any], nested_state.FlatArrays, dict[str, str]]:
    """Return the state's tree, its arrays, and the rest of the metadata."""
    with _opened(kind, path) as (file, metadata):
        arrays = {}

        def each() -> Iterator[tuple[str, NDArray[Any]]]:
            for key in sorted(file.keys()):
                yield key, (array := file.get_tensor(key))
                if key.startswith(only):
                    arrays[key] = keep(key, array)

        if _checksum_in_order(metadata, each()) != metadata["crc32"]:
            raise DamagedCheckpoint(f"{path} is damaged: its checksum does not match.")
        return json.loads(metadata.pop("state")), arrays, metadata


@contextmanager
def _opened(kind: Format, path: Path) -> Iterator[tuple[Any, dict[str, str]]]:
    from safetensors import SafetensorError, safe_open

    if not path.is_file():
        raise CheckpointError(f"There is no {kind.noun.removeprefix('a ')} file at {path}.")
    try:
        # A mapped file would count as a second copy in the process's memory.
        with safe_open(path, framework="numpy", backend="pread") as file:
            metadata = file.metadata() or {}
            if metadata.get("format") != kind.name:
                raise NotACheckpoint(f"{path} is not {kind.noun}. {kind.hint}")
            if int(metadata["format_version"]) > kind.version:
                raise CheckpointError(
                    f"{path} has format version {metadata['format_version']}, and neutral_train "
                    f"{__version__} reads up to {kind.version}. Upgrade neutral_train."
                )
            yield file, metadata
    except CheckpointError:
        raise
    except OSError as error:
        raise CheckpointError(f"Cannot read {path}: {error}.") from error
    except (SafetensorError, KeyError, ValueError, TypeError) as error:
        message = f"{path} is cut short, damaged or not {kind.noun} ({error})."
        hint = "" if path.suffix == ".safetensors" else f" {kind.hint}"
        raise DamagedCheckpoint(message + hint) from error


def checksum(metadata: Mapping[str, str], arrays: nested_state.FlatArrays) -> str:
    return _checksum_in_order(metadata, sorted(arrays.items()))


def _checksum_in_order(metadata: Mapping[str, str], arrays: Iterable[tuple[str, Any]]) -> str:
    crc = 0
    for key in sorted(metadata.keys() - {"crc32"}):
        crc = zlib.crc32(f"{key}={metadata[key]}\n".encode(), crc)
    for key, array in arrays:
        crc = zlib.crc32(f"{key} {array.dtype.name} {list(array.shape)}\n".encode(), crc)
        crc = zlib.crc32(array.reshape(-1).view("uint8").data, crc)
    return f"{crc:08x}"
