"""metrics.jsonl: one JSON object a line."""

import json
import math
from collections.abc import Mapping

FILE_NAME = "metrics.jsonl"
VERSION = 1
FIXED_KEYS = ("iter", "epoch", "format_version")
_PREFIX = "metric/"


def key_of(name: str) -> str:
    """Return a metric's key, which is no field's and no other metric's.

    >>> [key_of(name) for name in ("loss", "epoch", "metric/epoch", "metric/loss")]
    ['loss', 'metric/epoch', 'metric/metric/epoch', 'metric/loss']
    """
    bare = name
    while bare.startswith(_PREFIX):
        bare = bare.removeprefix(_PREFIX)
    return _PREFIX + name if bare in FIXED_KEYS else name


def line(iteration: int, epoch: int, values: Mapping[str, float]) -> bytes:
    # JSON has no NaN or infinity, so these go as text that `float` reads.
    metrics = {key_of(name): v if math.isfinite(v) else repr(v) for name, v in values.items()}
    record = {"iter": iteration, "epoch": epoch, **metrics, "format_version": VERSION}
    return f"{json.dumps(record)}\n".encode()
