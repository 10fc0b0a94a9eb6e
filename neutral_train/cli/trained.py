"""The arguments that `evaluate`, `predict` and `export` share."""

import argparse
import json
from collections.abc import Sequence
from pathlib import Path

from neutral_train.errors import UsageError
from neutral_train.recipes import Predictor
from neutral_train.recipes.registry import task_of
from neutral_train.recipes.saved_model import open_saved
from neutral_train.utils.checks import check_number


def add_arguments(parser: argparse.ArgumentParser, has_threshold: bool = False) -> None:
    parser.add_argument(
        "checkpoint", metavar="CHECKPOINT", help="a file, or a run's folder for its best or newest"
    )
    parser.add_argument("--backend", help="torch or mxnet (default: the one that trained it)")
    parser.add_argument("--device", default="auto", help="cpu or cuda:N (default: a GPU if any)")
    if has_threshold:
        parser.add_argument(
            "--threshold", type=float, help="the least score of a detector's box (default: 0.3)"
        )


def load_from(args: argparse.Namespace, overrides: Sequence[str]) -> tuple[Predictor, Path]:
    """Also return the file that it came from."""
    backend = [f"backend={json.dumps(args.backend)}"] if args.backend else []
    if (threshold := getattr(args, "threshold", None)) is not None:
        threshold = check_number("--threshold", threshold, below=1)
    saved = open_saved(args.checkpoint, [*overrides, *backend], args.device, threshold)
    predictor = task_of(saved.config).load(saved)
    if threshold is not None and "threshold" not in predictor.about:
        raise UsageError(f"The task {saved.config.get('task')} has no --threshold. Leave it out.")
    return predictor, saved.path
