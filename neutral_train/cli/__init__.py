"""The `neutral-train` command. Exit status: 0 success, 1 a failed check or run, 2 bad input."""

import argparse
import importlib
import io
import os
import select
import stat
import sys
from collections.abc import Sequence
from typing import TextIO

from neutral_train._version import __version__
from neutral_train.errors import NeutralTrainError
from neutral_train.utils.import_hooks import repairing_on_import

__all__ = ["main"]

# Each is a module of this package, with `add_arguments` and `run`. Its docstring is its help.
_COMMANDS = (
    "demo init train evaluate predict export summary compare convert inspect plot board doctor run"
)
_SYNC_HELP = "make errors surface in the call that causes them (slower)"


def main(argv: Sequence[str] | None = None) -> int:
    """Run the `neutral-train` command in this process.

    Args:
        argv: The words after `neutral-train`. By default, those of `sys.argv`.

    Returns:
        The exit status: 0 for success, 1 for a failed check or run, and 2 for bad input. Bad usage
        and `--help` raise `SystemExit`, as in argparse.

    Example:
        >>> main(["train", "examples/digits.yaml", "optimizer.lr=0.02"])  # doctest: +SKIP
    """
    if isinstance(sys.stdout, io.TextIOWrapper) and sys.stdout.errors == "strict":
        sys.stdout.reconfigure(errors="backslashreplace")  # Names may not fit an ASCII locale.
    parser = argparse.ArgumentParser(
        prog="neutral-train", description="One Trainer for PyTorch and MXNet/Gluon models."
    )
    parser.add_argument("--version", action="version", version=f"neutral_train {__version__}")
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    modules = {name: importlib.import_module(f"{__name__}.{name}") for name in _COMMANDS.split()}
    for name, module in modules.items():
        command = commands.add_parser(name, help=module.__doc__, description=module.__doc__)
        module.add_arguments(command)
        if name in ("demo", "train", "run"):
            command.add_argument("--sync", action="store_true", help=_SYNC_HELP)
    args, rest = parser.parse_known_args(argv)
    args.argv = list(sys.argv[1:] if argv is None else argv)
    # argparse takes positionals in one go, but they may stand on both sides of an option.
    more = vars(args).get("overrides", vars(args).get("shapes"))
    if more is not None and not any(word.startswith("-") for word in rest):
        setattr(args, "overrides" if "overrides" in args else "shapes", [*more, *rest])
    elif rest:
        parser.error(f"unrecognized arguments: {' '.join(rest)}")
    if getattr(args, "sync", False):
        from neutral_train.debug import synchronous_mode

        synchronous_mode()
    try:
        with repairing_on_import():  # A user's file may hold a plain `import mxnet`.
            status = int(modules[args.command].run(args))
        if sys.stdout is not None and not sys.stdout.closed:
            sys.stdout.flush()
        return status
    except BrokenPipeError:
        if args.command == "run" or not _has_lost_its_reader(sys.stdout):
            raise
        # Such as `head`. Python would fail again when it flushes on exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141  # As a shell reports SIGPIPE.
    except NeutralTrainError as error:
        print(f"neutral-train: error: {error}", file=sys.stderr)
        return error._exit_status


def _has_lost_its_reader(stream: TextIO) -> bool:
    """A pipe whose other end is closed counts as ready to be read."""
    try:
        is_pipe = stat.S_ISFIFO(os.fstat(stream.fileno()).st_mode)
        return is_pipe and bool(select.select([stream], [], [], 0)[0])
    except (OSError, ValueError):
        return False
