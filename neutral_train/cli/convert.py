"""Convert an MXNet model into PyTorch source code, with its weights and a test."""

import argparse
from pathlib import Path
from typing import TYPE_CHECKING

from neutral_train.backend.registry import backend_of_model, get_backend
from neutral_train.cli.models import (
    NOTHING_TO_CUT,
    SAVED_HELP,
    add_output_argument,
    build_model,
    parse_input,
)
from neutral_train.errors import UsageError
from neutral_train.recipes.user_code import run_file
from neutral_train.weights import load_weights

if TYPE_CHECKING:
    from neutral_train_convert.export import ExampleInput, Export

_FOLDER = "To name the folder to write, use -o."


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL", help=SAVED_HELP)
    parser.add_argument(
        "shapes",
        nargs="*",
        metavar="INPUT",
        help="a shape such as 2x3x224x224, or a .npy file, for each input (default: a guess)",
    )
    parser.add_argument(
        "--weights",
        metavar="FILE",
        help="a .params file or a checkpoint (default: the one beside the symbol file)",
    )
    parser.add_argument(
        "-o",
        dest="folder",
        type=Path,
        default="converted",
        metavar="DIR",
        help="default: converted",
    )
    add_output_argument(parser)
    parser.add_argument(
        "--rules", metavar="FILE", help="run this Python file of your own rules first"
    )
    parser.add_argument(
        "--force", action="store_true", help="replace an earlier conversion's files"
    )
    parser.add_argument("--no-verify", action="store_true", help="do not compare with MXNet")


def run(args: argparse.Namespace) -> int:
    if args.shapes and args.shapes[0].endswith(".params") and not args.weights:
        args.weights = args.shapes.pop(0)
    if args.model.endswith(".params"):
        raise UsageError(
            "Name the model first, as a symbol file or a block, then its .params file."
        )
    inputs = [parse_input(text) for text in args.shapes]
    get_backend("torch")  # Says how to install it.
    from neutral_train_convert.entry import convert_to_folder
    from neutral_train_convert.files import UnknownOutput, find_symbol_file, read_export
    from neutral_train_convert.folder import refuse_to_overwrite

    if not args.force:
        refuse_to_overwrite(args.folder)
    if args.rules:
        if not Path(args.rules).is_file():
            raise UsageError(f"There is no file of rules at {args.rules}.")
        run_file(Path(args.rules).resolve())  # As a module, whose layers' source can be read.
    if symbol_file := find_symbol_file(args.model):
        try:
            export = read_export(symbol_file, args.weights, args.output)
        except UnknownOutput as error:
            raise UsageError(f"{error} {_FOLDER}") from None
    elif args.output:
        raise UsageError(f"{NOTHING_TO_CUT} {_FOLDER}")
    else:
        export, inputs = _traced(args, inputs)
    print(convert_to_folder(export, inputs, args.folder, not args.no_verify))
    return 0


def _traced(
    args: argparse.Namespace, inputs: list["ExampleInput"]
) -> tuple["Export", list["ExampleInput"]]:
    get_backend("mxnet")  # The model's own file may import it.
    from neutral_train_convert.heads import take_heads_off
    from neutral_train_convert.mxnet_graphs import tracing

    model = build_model(args.model)
    if (kind := backend_of_model(model).name) != "mxnet":
        raise UsageError(f"A {kind} model cannot be converted. Give a Gluon block.")
    if args.weights:
        try:
            load_weights(model, args.weights, strict=True)
        except UsageError as error:
            if ":" in args.model or not Path(args.weights).is_file():
                raise
            raise UsageError(
                f"{error} If the model had other classes or settings than the zoo's, build it in "
                "a function, and convert FILE.py:FUNCTION."
            ) from None
    given = [each if isinstance(each, tuple) else each.shape for each in inputs]
    export, shapes = tracing.export(model, args.model, given)
    take_heads_off(export)
    if not args.weights and ":" not in args.model:
        export.notes.append("The weights are untrained: a zoo model needs --weights for its own.")
    return export, inputs or [*shapes]
