"""Print a model's layers with their shapes and parameters."""

import argparse

from neutral_train.cli.models import (
    NOTHING_TO_CUT,
    SAVED_HELP,
    add_output_argument,
    build_model,
    parse_shape,
    saved_model,
)
from neutral_train.errors import UsageError
from neutral_train.utils.checks import listing, suggestion


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL", help=SAVED_HELP)
    parser.add_argument(
        "shapes", nargs="*", metavar="SHAPE", help="of each input (default: 1x3x224x224)"
    )
    parser.add_argument("--mode", choices=("eval", "train"), default="eval")
    parser.add_argument("--block", metavar="PATH", help="only this block, with SHAPE as its input")
    add_output_argument(parser)
    parser.add_argument("--depth", type=int, help="join deeper layers into their block's row")


def run(args: argparse.Namespace) -> int:
    from neutral_train.debug import summary
    from neutral_train.debug.model_probe import ModelProbe

    shapes = [parse_shape(text) for text in args.shapes or ["1x3x224x224"]]
    if (model := saved_model(args.model, None, args.output, needs_weights=False)) is None:
        if args.output:
            raise UsageError(NOTHING_TO_CUT)
        model = build_model(args.model)
    if args.block:
        probe = ModelProbe(model)
        if args.block in probe.graph_layers:
            raise UsageError(f"{args.block!r} is one operator of a graph. --output ends it there.")
        layers = probe.layers
        if args.block not in layers:
            tops = listing([path for path in layers if path and "." not in path], 8)
            hint = suggestion(args.block, layers) or f" The top ones are {tops}."
            raise UsageError(f"The model has no block {args.block!r}.{hint}")
        model = layers[args.block]
    try:
        print(summary(model, *shapes, mode=args.mode, depth=args.depth))
    except TypeError as error:
        raise UsageError(
            f"The model cannot be called with {len(shapes)} inputs: {error}"
        ) from error
    return 0
