"""metrics.jsonl: one JSON object a line."""

import json
import math
import os
from collections.abc import Mapping
from pathlib import Path

FILE_NAME = "metrics.jsonl"
VERSION = 1
FIXED_KEYS = ("iter", "epoch", "format_version")


class MetricsFile:
    def __init__(self, work_dir: Path) -> None:
        self._file = (work_dir / FILE_NAME).open("a", encoding="utf-8", buffering=1)

    def __enter__(self) -> "MetricsFile":
        return self

    def __exit__(self, *exception: object) -> None:
        self._file.close()

    def write(self, iteration: int, epoch: int, values: Mapping[str, float]) -> None:
        # JSON has no NaN or infinity, so these go as text that `float` reads.
        metrics = {name: v if math.isfinite(v) else repr(v) for name, v in values.items()}
        record = {"iter": iteration, "epoch": epoch, **metrics, "format_version": VERSION}
        self._file.write(json.dumps(record) + "\n")

    def flush(self) -> None:
        os.fsync(self._file.fileno())
