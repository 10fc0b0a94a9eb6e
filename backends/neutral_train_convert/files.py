"""Reads a model that MXNet saved: a Module checkpoint, or an export."""

import json

from neutral_train.errors import CheckpointError, ConversionError, UsageError
from neutral_train.utils.files import StrPath
from neutral_train.weights.sources import read_weights
from neutral_train_convert.export import Export
from neutral_train_mxnet_entry.symbol_file import Outputs, SymbolFile
from neutral_train_mxnet_entry.symbol_file import find_symbol_file as find_symbol_file
from neutral_train_mxnet_entry.symbol_json import UnknownOutput as UnknownOutput


def read_export(
    symbol_file: StrPath, params_file: StrPath | None = None, output: Outputs = None
) -> Export:
    try:
        symbol = SymbolFile(symbol_file, output)
        path = symbol.params_file(params_file)
        stored = symbol.as_in_the_graph(read_weights(path, averaged=False))
        symbol.refuse_missing(stored, path)
    except (CheckpointError, UnknownOutput):
        raise
    except UsageError as error:
        raise ConversionError(str(error)) from error
    train, evaluation = map(symbol.plain.for_mode, (True, False))
    graphs = {"both": train} if train == evaluation else {"train": train, "eval": evaluation}
    inputs, weights = symbol.variables(stored)
    export = Export(
        str(symbol.path),
        {mode: json.dumps(graph, ensure_ascii=False) for mode, graph in graphs.items()},
        {name: array for name, array in stored.items() if name not in inputs},
        inputs,
        notes=symbol.plain.notes,
    )
    for name, weight in weights.items():
        if weight.is_constant:
            export.constants.add(name)
        export.note_factor(name, "lr_mult", weight.lr_mult)
        export.note_factor(name, "wd_mult", weight.wd_mult)
    return export
