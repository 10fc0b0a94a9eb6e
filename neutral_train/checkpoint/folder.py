"""A folder of checkpoints: which is the newest, and which may be deleted."""

import logging
import re
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from neutral_train.errors import CheckpointError
from neutral_train.storage import checkpoint_file
from neutral_train.storage.checkpoint_file import (
    Checkpoint,
    DamagedCheckpoint,
    Header,
    NotACheckpoint,
)
from neutral_train.storage.shards import Gather, Keep, keep_whole
from neutral_train.utils.checks import listing

_log = logging.getLogger("neutral_train")

_STANDARD_NAME = re.compile(r"(epoch|iter)_\d+\.safetensors")


class CheckpointFolder:
    """Reads the folder once, then follows its own writes, so that a save costs no scan.

    With no `path` there is nothing to find, and only a file with an absolute name can be saved.
    """

    def __init__(self, path: Path | None) -> None:
        self.path = path
        self._headers: dict[Path, Header] = {}  # Oldest first.
        self._unreadable: dict[Path, CheckpointError] = {}
        found = {}
        for file in sorted(path.iterdir()) if path and path.is_dir() else ():
            if file.name.startswith(".") or not file.is_file():
                continue
            try:
                found[file] = checkpoint_file.read_header(file)
            except (DamagedCheckpoint, NotACheckpoint) as error:
                if _STANDARD_NAME.fullmatch(file.name):  # Any other is the user's own.
                    self._unreadable[file] = error
            except CheckpointError as error:
                self._unreadable[file] = error
        self._headers = dict(sorted(found.items(), key=lambda entry: entry[1].sequence))

    def of_the_run(self) -> dict[Path, Header]:
        """Oldest first. A file under another name than it was saved with is the user's own."""
        return {path: each for path, each in self._headers.items() if each.is_own_name(path.name)}

    def unreadable(self) -> list[Path]:
        return [path for path in self._unreadable if _STANDARD_NAME.fullmatch(path.name)]

    def newest(self, keep: Keep = keep_whole) -> Checkpoint | None:
        """Read the newest file that is whole. Return None if the folder has no checkpoints."""
        if self.path is None:
            return None
        for error in self._unreadable.values():
            if not isinstance(error, (DamagedCheckpoint, NotACheckpoint)):
                raise error  # It may be the newest, and falling back would overwrite it.
        for error in self._unreadable.values():
            _log.warning("%s Passing over it.", error)
        own = self.of_the_run()
        for path, header in reversed(list(self._headers.items())):
            try:
                if path in own and header.auto_resumes:
                    return checkpoint_file.read(path, keep=keep)
                if not header.writer:  # Only the whole file's checksum vouches for its header.
                    checkpoint_file.read(path, only=())
            except DamagedCheckpoint as error:
                _log.warning("%s Passing over it.", error)
                self._unreadable[path] = error
                del self._headers[path]
        if self._unreadable:
            raise CheckpointError(
                f"Every checkpoint in {self.path} is damaged: "
                f"{listing([path.name for path in self._unreadable])}. Restore one from a backup, "
                "or start again with auto_resume=False."
            )
        if copies := [path.name for path in self._headers if path not in own]:
            _log.warning(
                "Starting afresh: %s in %s was renamed. To use it, pass resume_from_checkpoint.",
                *(listing(copies), self.path),
            )
        if foreign := sorted(path.name for path in self.path.glob("*.pth")):
            _log.warning(
                "Starting afresh: %s in %s came from another trainer. nt.load_weights reads it.",
                *(listing(foreign), self.path),
            )
        return None

    def save(
        self,
        name: str,
        state: Mapping[str, Any],
        is_periodic: bool,
        auto_resumes: bool,
        writer: str,
        gather: Gather | None = None,
    ) -> Header:
        path = Path(self.path or "", name)
        last = next(reversed(self._headers.values()), None)
        sequence = last.sequence + 1 if last else 0
        header = Header(sequence, path.name, is_periodic, auto_resumes, writer)
        checkpoint_file.write(path, state, header, gather)
        self._unreadable.pop(path, None)
        self._headers.pop(path, None)
        self._headers[path] = header
        return header

    def keep_newest(self, count: int) -> None:
        """Delete older periodic checkpoints. A renamed or replaced file is the user's own."""
        periodic = [path for path, header in self.of_the_run().items() if header.is_periodic]
        for path in periodic[:-count]:
            header = self._headers.pop(path)
            with suppress(CheckpointError):
                if checkpoint_file.read_header(path) == header:
                    path.unlink()


def read_file_or_run(path: Path, keep: Keep = keep_whole) -> Checkpoint:
    """Read a checkpoint file, or the newest good one in a run's folder."""
    if not path.is_dir():
        return checkpoint_file.read(path, keep=keep)
    folder = path / "checkpoints" if (path / "checkpoints").is_dir() else path
    if (checkpoint := CheckpointFolder(folder).newest(keep)) is None:
        raise CheckpointError(f"There is no checkpoint in {folder}. Give a run's folder.")
    return checkpoint
