"""Run a checkpoint on images: write the results as JSON, and draw a detector's boxes."""

import argparse
import re
from pathlib import Path

from neutral_train.cli import trained
from neutral_train.recipes.prediction import list_images, predict


def add_arguments(parser: argparse.ArgumentParser) -> None:
    trained.add_arguments(parser, has_threshold=True)
    parser.add_argument(
        "overrides",
        nargs="*",
        metavar="IMAGE",
        help="images, folders of them, and settings such as model.nms=0.3",
    )
    parser.add_argument(
        "-o",
        "--output",
        type=Path,
        default="predictions",
        metavar="DIR",
        help="default: predictions",
    )
    parser.add_argument("--no-draw", action="store_true", help="write the JSON only")


def run(args: argparse.Namespace) -> int:
    settings = [w for w in args.overrides if re.match(r"[\w.]+=", w) and not Path(w).exists()]
    images = list_images([word for word in args.overrides if word not in settings])
    predict(*trained.load_from(args, settings), images, args.output, not args.no_draw)
    return 0
