"""The metrics as a table."""

import csv
import glob
import io
import logging
import shutil
import zlib
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from neutral_train.errors import UsageError
from neutral_train.loggers.append_file import AppendFile
from neutral_train.loggers.base import Logger, Status
from neutral_train.loggers.tags import Tags
from neutral_train.utils.files import StrPath, atomic_write, unused_path
from neutral_train.utils.text import printable

_log = logging.getLogger("neutral_train")

_FILE_NAME = "metrics.csv"
_STEP = "step"


class CSVLogger(Logger):
    """Writes a table with the column "step", and one for each metric. A resume continues it.

    A file that holds anything but the run's own past is first copied to `metrics.1.csv` and so on.

    Args:
        path: The file. None is `work_dir/metrics.csv`.

    Attributes:
        path: The file, once it is known.
    """

    def __init__(self, path: StrPath | None = None) -> None:
        self.path = self._given_path = None if path is None else Path(path)
        if self.path is not None and self.path.is_dir():
            raise UsageError(f"CSVLogger takes a file, such as {self.path / _FILE_NAME}.")
        self._columns = Tags("The CSV file", _as_text, [_STEP])
        self._num_rows = self._checksum = 0  # They tell this run's rows from any others.
        self._file: AppendFile | None = None

    def open(self, work_dir: Path | None, resumes: bool) -> None:
        """Cut the file, by default in `work_dir`, back to the checkpoint that the run `resumes`."""
        if (path := self._given_path or (work_dir and work_dir / _FILE_NAME)) is None:
            raise UsageError(
                "CSVLogger has nowhere to write, as there is no work_dir. Give it a file, as in "
                f"CSVLogger({_FILE_NAME!r})."
            )
        self.path = path = path.absolute()
        content = path.read_bytes() if path.exists() else b""
        found = content.splitlines()[1:]
        rows = found[: self._num_rows]
        if not resumes or _checksum(rows) != self._checksum:
            rows = []
            self._start_anew()
        if len(rows) < len(found) or (content and not content.startswith(_header([]))):
            shutil.copy(path, kept := unused_path(path))
            _log.info("%s held other rows. It is kept as %s.", path, kept.name)
        self._rewrite(path, rows)

    def log_metrics(self, metrics: Mapping[str, float], step: int) -> None:
        """Add a row with `metrics` at `step`. A new name adds a column."""
        was_closed = self._file is None
        if self._file is None or self._file.is_gone():
            self.open(self.path and self.path.parent, resumes=True)
        assert self._file is not None
        self._columns.assign(metrics)
        if len(self._columns) > self._width:
            self._file.flush()
            self._rewrite(self._file.path, self._file.path.read_bytes().splitlines()[1:])
        cells = (repr(float(metrics[name])) if name in metrics else "" for name in self._columns)
        row = ",".join([str(int(step)), *cells]).encode()
        self._file.append(row + b"\n")
        self._num_rows, self._checksum = self._num_rows + 1, _checksum([row], self._checksum)
        if was_closed:
            self.close("finished")

    def flush(self) -> None:
        """Wait until the rows are on the disk."""
        if self._file is not None and not self._file.is_gone():
            self._file.flush(to_disk=True)

    def close(self, status: Status) -> None:
        """Close the file, whatever the `status`."""
        file, self._file = self._file, None
        if file is not None:
            file.close()

    def earlier_run_files(self, work_dir: Path) -> list[Path]:
        """Return the table and its copies, if they are in `work_dir`."""
        path, inside = (self._given_path or work_dir / _FILE_NAME).absolute(), work_dir.absolute()
        if not path.is_relative_to(inside):
            return []
        path = work_dir / path.relative_to(inside)
        copies = path.parent.glob(f"{glob.escape(path.stem)}.[0-9]*{path.suffix}")
        return [each for each in (path, *copies) if each.is_file()]

    def state_dict(self) -> dict[str, Any]:
        """Return how far the table reaches."""
        columns = [list(pair) for pair in self._columns.items()]
        return {"columns": columns, "num_rows": self._num_rows, "checksum": self._checksum}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Go on from a `state` that `state_dict` returned."""
        self._columns.replace(state["columns"])
        self._num_rows, self._checksum = state["num_rows"], state["checksum"]

    def _start_anew(self) -> None:
        self._columns.clear()
        self._num_rows = self._checksum = 0

    def _rewrite(self, path: Path, rows: Iterable[bytes]) -> None:
        """Rows hold only numbers, so each comma in one parts two cells."""
        width = len(self._columns)
        bare = (row.rstrip(b",") for row in rows)
        lines = [
            _header(self._columns.values()),
            *(r + b"," * (width - r.count(b",")) for r in bare),
        ]
        with atomic_write(path) as partial:
            partial.write_bytes(b"\n".join(lines) + b"\n")
        if self._file is not None:
            self._file.close()
        self._file, self._width = AppendFile(path), width


def _as_text(name: str) -> str:
    """A spreadsheet would run a cell that begins like a formula."""
    text = printable(name)
    return f"'{text}" if text.lstrip().startswith(("=", "+", "-", "@")) else text


def _header(columns: Iterable[str]) -> bytes:
    line = io.StringIO()
    csv.writer(line, quoting=csv.QUOTE_ALL, lineterminator="").writerow([_STEP, *columns])
    return line.getvalue().encode()


def _checksum(rows: Iterable[bytes], checksum: int = 0) -> int:
    for row in rows:
        checksum = zlib.crc32(row.rstrip(b",") + b"\n", checksum)  # Later columns do not count.
    return checksum
