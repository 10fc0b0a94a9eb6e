"""Find objects in images with a CenterNet checkpoint: write the boxes as JSON, and draw them."""

import argparse
import re
from pathlib import Path

from neutral_train.cli import detectors
from neutral_train.utils.checks import check_number


def add_arguments(parser: argparse.ArgumentParser) -> None:
    detectors.add_arguments(parser)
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
    parser.add_argument(
        "--threshold", type=float, default=0.3, help="the least score to keep (default: 0.3)"
    )
    parser.add_argument("--no-draw", action="store_true", help="write the JSON only")


def run(args: argparse.Namespace) -> int:
    from neutral_train.recipes.centernet.prediction import list_images, predict

    threshold = check_number("--threshold", args.threshold, below=1)
    settings = [w for w in args.overrides if re.match(r"[\w.]+=", w) and not Path(w).exists()]
    images = list_images([word for word in args.overrides if word not in settings])
    predict(detectors.load_from(args, settings), images, args.output, threshold, not args.no_draw)
    return 0
