"""Find the first place where two models differ."""

import argparse
from pathlib import Path
from typing import Any

import numpy as np

from neutral_train.cli.models import (
    NOTHING_TO_CUT,
    SAVED_HELP,
    add_output_argument,
    build_model,
    parse_input,
    saved_model,
)
from neutral_train.errors import UsageError
from neutral_train.weights import load_weights


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("a", metavar="A", help=f"{SAVED_HELP}; or a recording")
    parser.add_argument("b", metavar="B", help="its twin")
    parser.add_argument(
        "shapes", nargs="*", metavar="INPUT", help="a shape for random values, or a .npy file"
    )
    parser.add_argument("--weights-a", metavar="FILE", help="load these into A first")
    parser.add_argument("--weights-b", metavar="FILE", help="load these into B, and check them")
    parser.add_argument("--weight-map", metavar="FILE")
    add_output_argument(parser)
    parser.add_argument("--steps", type=int, default=5, help="updates (default: %(default)s)")
    parser.add_argument("--mode", choices=("eval", "train"), help="only this one")
    parser.add_argument(
        "--report",
        action="append",
        default=[],
        metavar="FILE",
        help="also write a .html or .json file",
    )


def run(args: argparse.Namespace) -> int:
    from neutral_train.parity import compare
    from neutral_train.parity.report import report_path

    reports = [report_path(name) for name in args.report]
    is_recorded = not args.a.endswith((".py", ".json")) and (
        Path(args.a).is_file() or args.a.endswith(".safetensors")
    )
    if not (args.shapes or is_recorded):
        raise UsageError("Give the input's shape after the models, such as 2x3x64x64.")
    if is_recorded and args.weights_a:
        raise UsageError("A recording holds its own weights: leave --weights-a out.")
    generator = np.random.RandomState(0)
    example = tuple(_input(text, generator) for text in args.shapes) or None
    a = args.a if is_recorded else saved_model(args.a, args.weights_a, args.output)
    b = saved_model(args.b, args.weights_b, args.output)
    if args.output and (is_recorded or a is None) and b is None:
        raise UsageError(NOTHING_TO_CUT)
    a = _built(args.a, args.weights_a) if a is None else a
    b = _built(args.b, args.weights_b) if b is None else b
    modes, weights = args.mode or ("eval", "train"), "own" if args.weights_b else "auto"
    report = compare(
        a, b, example, modes=modes, steps=args.steps, weight_map=args.weight_map, weights=weights
    )
    print(report)
    for path in reports:
        report.save(path)
    return 0 if report.ok else 1


def _built(name: str, weights: str | None) -> Any:
    model = build_model(name)
    if weights:
        load_weights(model, weights, strict=True)
    return model


def _input(text: str, generator: np.random.RandomState) -> Any:
    given = parse_input(text)
    return generator.standard_normal(given) if isinstance(given, tuple) else given
