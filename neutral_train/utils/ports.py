"""TCP ports on this host."""

import socket


def free_port() -> int:
    """Return a TCP port that nothing on this host is using now."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return int(probe.getsockname()[1])
