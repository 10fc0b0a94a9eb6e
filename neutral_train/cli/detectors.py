"""The arguments that `evaluate` and `predict` share."""

import argparse
import json
from collections.abc import Sequence
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from neutral_train.recipes.centernet.checkpoint import LoadedDetector


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "checkpoint", metavar="CHECKPOINT", help="a file, or a run's folder for its newest"
    )
    parser.add_argument("--backend", help="torch or mxnet (default: the one that trained it)")
    parser.add_argument("--device", default="auto", help="cpu or cuda:N (default: a GPU if any)")


def load_from(args: argparse.Namespace, overrides: Sequence[str]) -> "LoadedDetector":
    from neutral_train.recipes.centernet.checkpoint import load_detector

    backend = [f"backend={json.dumps(args.backend)}"] if args.backend else []
    return load_detector(args.checkpoint, [*overrides, *backend], args.device)
