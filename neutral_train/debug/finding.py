"""Something that a check has found."""

from typing import NamedTuple

ERROR, WARNING = "error", "warning"


class Finding(NamedTuple):
    check: str
    severity: str  # "error": the run cannot be right. "warning": it probably is not.
    message: str  # What was seen, and what to do.
