"""Score a checkpoint on labelled images."""

import argparse
from pathlib import Path

from neutral_train.cli import trained
from neutral_train.recipes.results import save_pictures, write_json
from neutral_train.utils.text import printable


def add_arguments(parser: argparse.ArgumentParser) -> None:
    trained.add_arguments(parser)
    parser.add_argument(
        "overrides",
        nargs="*",
        metavar="key=value",
        help="for example data.root=DIR or data.val=test (default: the run's held-out images)",
    )
    parser.add_argument("--json", type=Path, metavar="FILE", help="write the scores here as well")
    parser.add_argument(
        "-o",
        "--output",
        type=Path,
        default="evaluation",
        metavar="DIR",
        help="for pictures, such as a confusion matrix (default: evaluation)",
    )


def run(args: argparse.Namespace) -> int:
    predictor, path = trained.load_from(args, args.overrides)
    scores = predictor.evaluate()
    print(scores.text)
    if args.json is not None:
        write_json(args.json, {"checkpoint": str(path), **scores.values})
    for picture in save_pictures(scores.pictures, args.output):
        print(printable(f"Saved {picture}"))
    return 0
