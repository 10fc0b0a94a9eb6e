"""New processes that are forked from one which has imported the frameworks and done nothing else.

Importing is most of a fresh interpreter's cost. Tests of importing itself use `run_python`.
"""

import multiprocessing
import os
import socket
import sys
import tempfile
import textwrap
from pathlib import Path

_context = multiprocessing.get_context("forkserver")
_context.set_forkserver_preload(["neutral_train_mxnet", "mxnet", "torch._dynamo", "tensorboardX"])


def _main(code, arguments, variables, channel, error_file):
    os.setsid()
    os.environ.update(variables)
    sys.argv = ["-c", *arguments]
    os.dup2(channel.fileno(), 1)
    os.dup2(os.open(error_file, os.O_WRONLY), 2)
    sys.stdin = channel.makefile("r")
    exec(code, {"__name__": "__main__"})


class Job:
    """Runs `code` in a session of its own."""

    def __init__(self, code, *arguments, **variables):
        self._channel, theirs = socket.socketpair()
        self._channel.settimeout(120)
        self.stdout = self._channel.makefile("r")
        self._errors = tempfile.NamedTemporaryFile()  # noqa: SIM115
        words = list(map(str, arguments))
        settings = (textwrap.dedent(code), words, variables, theirs, self._errors.name)
        self._process = _context.Process(target=_main, args=settings)
        self._process.start()
        theirs.close()
        self.pid = self._process.pid

    def finish(self, status=0, typed=""):
        """Return what it printed, and its error output."""
        if typed:
            self._channel.sendall(typed.encode())
        output = self.stdout.read()
        self._process.join(120)
        errors = Path(self._errors.name).read_text()
        assert self._process.exitcode == status, output + errors
        return output, errors

    def __enter__(self):
        return self

    def __exit__(self, *error):
        self._process.kill()
        self._process.join()
        for resource in (self.stdout, self._channel, self._errors):
            resource.close()


def run_warm(code, *arguments, status=0, **variables):
    with Job(code, *arguments, **variables) as job:
        return job.finish(status)
