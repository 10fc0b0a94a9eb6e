"""Cuts a run's logs back to the point that it resumes from, so that no step appears twice.

What is cut moves to work_dir/superseded/N. It is written there before it is removed.
"""

import json
import logging
import re
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from neutral_train.checkpoint.superseded import next_folder
from neutral_train.loggers import console, jsonl
from neutral_train.loggers.records import records
from neutral_train.loggers.tags import plain_tag
from neutral_train.utils.files import atomic_write

_log = logging.getLogger("neutral_train")

Split = tuple[list[bytes], list[bytes]]  # What stays, and what goes.


# How the lines of hooks/log_lines.py begin.
_POSITION = re.compile(
    r"\[[^]]*\] (?:Epoch: \[(\d+)\]\[(\d+)/|Iter: \[(\d+)/|Evaluation at iteration (\d+) )"
)

Position = tuple[int, int, int]  # The iteration, the epoch and the iteration within the epoch.


def reports_later_than(line: str, position: Position | None) -> bool:
    """Tell whether a line of the log file gives metrics from after `position`."""
    match = _POSITION.match(line)
    if match is None or position is None:
        return match is not None
    numbers = tuple(int(group) for group in match.groups() if group is not None)
    return numbers > (position[1:] if len(numbers) == 2 else position[:1])


@dataclass
class LogTrimmer:
    work_dir: Path
    start_iter: int
    last_written: Mapping[str, int] | None  # Each metric's last step. None: up to `start_iter`.
    last_line: Position | None
    tags: Mapping[str, str]  # By name. Else the plain one.
    folder: Path | None  # Where this start has moved checkpoints, if anywhere.

    def metrics_file(self) -> None:
        self._rewrite(self.work_dir / jsonl.FILE_NAME, self._split_metrics)

    def log_file(self, rank: int) -> None:
        path = console.log_file_path(self.work_dir, rank)
        kept = self._set_aside(path, self._split_log)
        if kept is not None:
            with path.open("r+b") as file:  # In place, because a log handler has it open.
                file.write(kept)
                file.truncate()

    def event_files(self, paths: Iterable[Path]) -> None:
        for path in paths:
            self._rewrite(path, self._split_events)

    def report(self) -> None:
        if "_folder" in vars(self):
            _log.info("Log entries that are outdated or unreadable have moved to %s.", self._folder)

    def _keeps(self, name: str, step: int) -> bool:
        if self.last_written is None:
            return step < self.start_iter
        return name in self.last_written and step <= self.last_written[name]

    def _split_metrics(self, content: bytes) -> Split:
        names = {jsonl.key_of(name): name for name in self.last_written or ()}
        kept, cut = [], []
        for line in content.splitlines(keepends=True):
            try:
                record = json.loads(line)
                keys = [key for key in record if key not in jsonl.FIXED_KEYS]
                outdated = [k for k in keys if not self._keeps(names.get(k, k), record["iter"])]
            except (ValueError, TypeError, KeyError):  # A line that a crash cut short.
                cut.append(line)
                continue
            if outdated:
                cut.append(line)
                line = json.dumps({k: v for k, v in record.items() if k not in outdated}).encode()
            if len(outdated) < len(keys) or not keys:
                kept.append(line.rstrip() + b"\n")
        return kept, cut

    def _split_log(self, content: bytes) -> Split:
        kept: list[bytes] = []
        cut: list[bytes] = []
        for line in content.splitlines(keepends=True):
            is_outdated = reports_later_than(line.decode(errors="replace"), self.last_line)
            (cut if is_outdated else kept).append(line)
        return kept, cut

    def _split_events(self, content: bytes) -> Split:
        from neutral_train.loggers.protocol import event_in

        names = {self.tags.get(name, plain_tag(name)): name for name in self.last_written or ()}
        kept: list[bytes] = []
        cut: list[bytes] = []
        for record, payload in records(content):
            event = event_in(payload)
            stays = event is not None and all(
                self._keeps(names.get(value.tag, value.tag), event.step)
                if value.HasField("simple_value")
                else event.step < self.start_iter
                for value in event.summary.value
            )
            (kept if stays else cut).append(record)
        return kept, cut

    def _rewrite(self, path: Path, split: Callable[[bytes], Split]) -> None:
        kept = self._set_aside(path, split)
        if kept is not None:
            with atomic_write(path) as partial:
                partial.write_bytes(kept)

    def _set_aside(self, path: Path, split: Callable[[bytes], Split]) -> bytes | None:
        """Return what the file should now hold, or None if that is what it holds."""
        content = path.read_bytes() if path.is_file() else b""
        kept, cut = (b"".join(parts) for parts in split(content))
        if cut:
            # Without "tfevents" in its name, TensorBoard does not show it.
            with atomic_write(self._folder / path.name.replace("tfevents", "cut")) as partial:
                partial.write_bytes(cut)
        return None if kept == content else kept

    @cached_property
    def _folder(self) -> Path:
        return self.folder or next_folder(self.work_dir)
