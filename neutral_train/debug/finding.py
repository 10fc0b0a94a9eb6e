"""Something that a check has found."""

from typing import NamedTuple

ERROR, WARNING = "error", "warning"


class Finding(NamedTuple):
    """A problem that `diagnose` or a `Watch` has found.

    Attributes:
        check: The check's name, such as "label_range" or "vanishing".
        severity: "error" if the run cannot be right, or "warning" if it probably is not.
        message: What was seen, and what to do.
    """

    check: str
    severity: str
    message: str
