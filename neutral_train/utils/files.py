"""File writes that a crash cannot leave half done."""

import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from neutral_train.errors import UsageError

StrPath = str | os.PathLike[str]
_PARTIAL_SUFFIX = ".nt-partial"


@contextmanager
def atomic_write(path: Path) -> Iterator[Path]:
    """Yield a temporary path to write. On success it is synced and renamed to `path`."""
    # A folder, because a writer may make temporary files of its own beside the one it is given.
    folder = path.with_name(f".{os.urandom(6).hex()}{_PARTIAL_SUFFIX}")
    folder.mkdir(parents=True)
    partial = folder / "partial"
    try:
        partial.touch()
        mode = partial.stat().st_mode
        yield partial
        partial.chmod(mode)  # Such temporary files are private.
        _sync(partial, os.O_RDWR)
        os.replace(partial, path)
        if os.name == "posix":
            _sync(path.parent, os.O_RDONLY)  # Makes the rename durable.
    finally:
        shutil.rmtree(folder, ignore_errors=True)


def remove_partial_writes(folder: Path) -> None:
    """Clear what a killed process left. Call it only while nobody else writes to `folder`."""
    for path in folder.glob(f".*{_PARTIAL_SUFFIX}"):
        shutil.rmtree(path, ignore_errors=True)


def _sync(path: Path, flags: int) -> None:
    descriptor = os.open(path, flags)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def write_text(path: Path, text: str) -> None:
    with atomic_write(path) as partial:
        partial.write_text(text, encoding="utf-8")


def unused_path(path: Path) -> Path:
    """Return `name.1.ext`, or `name.2.ext` if that exists, and so on."""
    number = 1
    while (candidate := path.with_name(f"{path.stem}.{number}{path.suffix}")).exists():
        number += 1
    return candidate


@contextmanager
def writing(path: Path) -> Iterator[None]:
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        yield
    except OSError as error:
        raise UsageError(f"Cannot write {path}: {error.strerror}. Choose another place.") from None
