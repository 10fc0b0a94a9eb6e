"""The memory of this process, in bytes."""

import sys


def resident() -> int:
    import psutil  # Slow to import.

    return psutil.Process().memory_info().rss


def peak() -> int | None:
    """None on Windows. Elsewhere psutil has no peak, so this asks the system."""
    if sys.platform == "win32":
        return None
    import resource

    most = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return most if sys.platform == "darwin" else most * 1024
