"""Start TensorBoard on localhost, showing every point."""

import argparse
import tempfile
from contextlib import suppress
from pathlib import Path

from neutral_train.errors import UsageError
from neutral_train.utils.imports import require

_PLUGINS = ("scalars", "images", "histograms", "distributions", "text", "audio", "timeseries")
_EVERY_POINT = 2**31 - 1  # 0 is documented to mean all, and shows none.


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("runs", nargs="+", metavar="RUN", help="a run's folder")
    parser.add_argument("--port", type=int, help="default: the first free one from 6006")


def run(args: argparse.Namespace) -> int:
    if missing := [name for name in args.runs if not Path(name).is_dir()]:
        raise UsageError(f"There is no folder {missing[0]}. Give a run's work_dir.")
    if args.port is not None and not 0 <= args.port < 65536:
        raise UsageError(f"--port must be from 0 to 65535, not {args.port}.")
    program = require("tensorboard.program", "plot", "board")
    with tempfile.TemporaryDirectory() as links:
        # Links, because TensorBoard's own list of folders breaks on a comma or a colon.
        for name in args.runs:
            folder = Path(name).resolve()
            link = Path(links, folder.name or "root")
            while link.is_symlink():
                link = link.with_name(f"{link.name}+")
            link.symlink_to(folder)
        board = program.TensorBoard()
        samples = ",".join(f"{plugin}={_EVERY_POINT}" for plugin in _PLUGINS)
        options = [f"--logdir={links}", "--host=127.0.0.1", f"--samples_per_plugin={samples}"]
        options += ["--load_fast=false", "--purge_orphaned_data=false"]
        board.configure(
            ["tensorboard", *options, *([] if args.port is None else [f"--port={args.port}"])]
        )
        with suppress(KeyboardInterrupt):
            return 2 if board.main() else 0
    return 0
