"""Run an unchanged old script, with `import mxnet` and `import gluoncv` working."""

import argparse
import os
import runpy
import sys
import traceback

from neutral_train.backend.registry import frameworks
from neutral_train.errors import UsageError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("script", metavar="SCRIPT")
    parser.add_argument("arguments", nargs=argparse.REMAINDER, help="passed on to the script")


def run(args: argparse.Namespace) -> int:
    if not os.path.isfile(args.script):
        raise UsageError(f"There is no script at {args.script}.")
    for framework in frameworks().values():
        framework.repair_imports()
    sys.argv = [args.script, *args.arguments]
    sys.path[0] = os.path.dirname(os.path.realpath(args.script))
    try:
        runpy.run_path(args.script, run_name="__main__")
    except Exception as error:
        # As Python would report it: from the script's own first frame.
        frame = error.__traceback__
        while frame is not None and frame.tb_frame.f_code.co_filename != args.script:
            frame = frame.tb_next
        traceback.print_exception(type(error), error, frame)
        return 1
    return 0
