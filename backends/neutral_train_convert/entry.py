"""The two ways in: `from_mxnet`, and the `convert` command."""

import logging
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from torch import nn

from neutral_train.errors import UsageError
from neutral_train.utils.files import StrPath
from neutral_train.utils.text import printable, table
from neutral_train_convert.export import Converter, Export
from neutral_train_convert.files import read_export
from neutral_train_convert.folder import refuse_to_overwrite, write_folder
from neutral_train_convert.proving import convert_and_verify

_log = logging.getLogger("neutral_train")


def module_from(symbol_file: StrPath, params_file: StrPath, shapes: Any, verify: bool) -> nn.Module:
    shapes = list(shapes or ())
    shapes = [shapes] if shapes and all(isinstance(n, int) for n in shapes) else shapes
    if not all(
        isinstance(s, Sequence) and all(type(n) is int and n > 0 for n in s) for s in shapes
    ):
        raise UsageError(f"input_shapes looks like [(2, 3, 224, 224)], not {shapes!r:.60}.")
    outcome = convert_and_verify(read_export(symbol_file, params_file), shapes, verify)
    _log.log(
        logging.WARNING if verify and not outcome.proof else logging.INFO, "%s", outcome.verdict
    )
    for note in outcome.notes:
        _log.warning("%s", note)
    return outcome.port.model


class TorchConverter(Converter):
    def read(self, symbol_file: Path, params_file: Path) -> Export:
        return read_export(symbol_file, params_file)

    def check_is_free(self, folder: Path) -> None:
        refuse_to_overwrite(folder)

    def write(self, export: Export, inputs: Sequence[Any], folder: Path, verify: bool) -> str:
        outcome = convert_and_verify(export, inputs, verify)
        files = write_folder(outcome, folder)
        count = sum(parameter.numel() for parameter in outcome.port.model.parameters())
        lines = [f"Converted {export.origin}: {count:,} parameters.", outcome.verdict]
        if len(outcome.port.inputs) > 1:
            lines.append(f"It takes, in this order: {', '.join(outcome.port.inputs)}.")
        lines += [f"Note: {note}" for note in outcome.notes]
        rows = table((folder / name, purpose) for name, purpose in files.items())
        return "\n".join([*map(printable, lines), "", rows])
