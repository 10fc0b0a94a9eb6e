"""The two ways in: `from_mxnet`, and the `convert` command."""

import logging
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from torch import nn

from neutral_train.errors import UsageError
from neutral_train.utils.files import StrPath
from neutral_train.utils.text import printable, table
from neutral_train_convert.building import convert
from neutral_train_convert.checks.differences import InputNeeded
from neutral_train_convert.conversion import Conversion, convert_and_verify
from neutral_train_convert.export import ExampleInput, Export
from neutral_train_convert.files import read_export
from neutral_train_convert.folder import write_folder

_log = logging.getLogger("neutral_train")


def convert_to_module(
    symbol_file: StrPath, params_file: StrPath | None, output: Any, shapes: Any, verify: bool
) -> nn.Module:
    shapes = list(shapes or ())
    shapes = [shapes] if shapes and all(isinstance(n, int) for n in shapes) else shapes
    if not all(
        isinstance(s, Sequence) and all(type(n) is int and n > 0 for n in s) for s in shapes
    ):
        raise UsageError(f"input_shapes looks like [(2, 3, 224, 224)], not {shapes!r:.60}.")
    export = read_export(symbol_file, params_file, output)
    try:
        conversion = convert_and_verify(export, shapes, verify)
    except InputNeeded as error:  # Like a missing MXNet, it does not stop a program.
        conversion = Conversion(convert(export), f"Not verified: {error}")
    level = logging.WARNING if verify and not conversion.verification else logging.INFO
    _log.log(level, "%s", conversion.verdict)
    for note in conversion.notes:
        _log.warning("%s", note)
    return conversion.converted.model


def convert_to_folder(
    export: Export, inputs: Sequence[ExampleInput], folder: Path, verify: bool
) -> str:
    """Convert, verify and write the files. Return a report."""
    conversion = convert_and_verify(export, inputs, verify)
    files = write_folder(conversion, folder)
    count = sum(parameter.numel() for parameter in conversion.converted.model.parameters())
    lines = [f"Converted {export.origin}: {count:,} parameters.", conversion.verdict]
    if len(conversion.converted.inputs) > 1:
        lines.append(f"It takes, in this order: {', '.join(conversion.converted.inputs)}.")
    lines += [f"Note: {note}" for note in conversion.notes]
    rows = table((folder / name, purpose) for name, purpose in files.items())
    return "\n".join([*map(printable, lines), "", rows])
