"""The `neutral-train` command. Exit status: 0 success, 1 a failed check or run, 2 bad input."""

import argparse
import io
import sys
from collections.abc import Sequence

from neutral_train._version import __version__
from neutral_train.cli import _demo, _doctor, _inspect, _run, _train
from neutral_train.errors import NeutralTrainError

__all__ = ["main"]

_COMMANDS = {"demo": _demo, "train": _train, "inspect": _inspect, "doctor": _doctor, "run": _run}


def main(argv: Sequence[str] | None = None) -> int:
    if isinstance(sys.stdout, io.TextIOWrapper) and sys.stdout.errors == "strict":
        sys.stdout.reconfigure(errors="backslashreplace")  # Names may not fit an ASCII locale.
    parser = argparse.ArgumentParser(
        prog="neutral-train", description="One Trainer for PyTorch and MXNet/Gluon models."
    )
    parser.add_argument("--version", action="version", version=f"neutral_train {__version__}")
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    for name, module in _COMMANDS.items():
        command = commands.add_parser(name, help=module.__doc__, description=module.__doc__)
        module.add_arguments(command)
    args, rest = parser.parse_known_args(argv)
    args.argv = list(sys.argv[1:] if argv is None else argv)
    # argparse takes positionals in one go, but overrides may stand on both sides of an option.
    if hasattr(args, "overrides") and not any(word.startswith("-") for word in rest):
        args.overrides += rest
    elif rest:
        parser.error(f"unrecognized arguments: {' '.join(rest)}")
    try:
        return int(_COMMANDS[args.command].run(args))
    except NeutralTrainError as error:
        print(f"neutral-train: error: {error}", file=sys.stderr)
        return error._exit_status
