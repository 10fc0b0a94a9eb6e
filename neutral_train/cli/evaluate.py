"""Score a CenterNet checkpoint on labelled images."""

import argparse
from pathlib import Path

from neutral_train.cli import detectors


def add_arguments(parser: argparse.ArgumentParser) -> None:
    detectors.add_arguments(parser)
    parser.add_argument(
        "overrides",
        nargs="*",
        metavar="key=value",
        help="for example data.root=DIR or data.val=test (default: the run's held-out images)",
    )
    parser.add_argument("--json", type=Path, metavar="FILE", help="write the scores here as well")


def run(args: argparse.Namespace) -> int:
    from neutral_train.recipes.centernet.evaluation import score

    score(detectors.load_from(args, args.overrides), args.json)
    return 0
