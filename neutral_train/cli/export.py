"""Write a checkpoint as one ONNX file, which takes images and gives what `predict` does."""

import argparse
from pathlib import Path

from neutral_train.cli import trained
from neutral_train.errors import UsageError
from neutral_train.recipes import OnnxGraph
from neutral_train.utils.text import printable


def add_arguments(parser: argparse.ArgumentParser) -> None:
    trained.add_arguments(parser, has_threshold=True)
    parser.add_argument(
        "overrides", nargs="*", metavar="key=value", help="for example model.shift_test=false"
    )
    parser.add_argument(
        "-o",
        "--output",
        type=Path,
        default="model.onnx",
        metavar="FILE",
        help="default: model.onnx",
    )


def run(args: argparse.Namespace) -> int:
    if args.output.suffix.lower() != ".onnx":  # A slip could overwrite the checkpoint itself.
        raise UsageError(f"The file's name must end in .onnx, and {args.output} does not.")
    graph = OnnxGraph()
    predictor, path = trained.load_from(args, args.overrides)
    predictor.export(graph)
    outputs = graph.save(args.output, predictor.about)
    print(printable(f"Wrote {args.output} from {path}. Its outputs: {', '.join(outputs)}."))
    return 0
