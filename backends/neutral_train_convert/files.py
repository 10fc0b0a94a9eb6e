"""Reads a model that MXNet exported."""

from contextlib import suppress
from pathlib import Path

from neutral_train.errors import ConversionError
from neutral_train.utils.files import StrPath
from neutral_train.weights.sources import read_weights
from neutral_train_convert.export import Export
from neutral_train_convert.graph import parse_graph


def read_export(symbol_file: StrPath, params_file: StrPath) -> Export:
    path = Path(symbol_file).expanduser()
    try:
        text = path.read_bytes().decode("utf-8-sig")
    except OSError as error:
        raise ConversionError(f"Cannot read the symbol file {path}: {error.strerror}.") from None
    except ValueError:
        raise ConversionError(
            f"{path} is not UTF-8 text. Give the symbol file first, and then the .params file."
        ) from None
    graph, stored = parse_graph(text, str(path)), read_weights(Path(params_file), averaged=False)
    weights = {name.removeprefix("arg:").removeprefix("aux:"): a for name, a in stored.items()}
    export = Export(str(path), {"both": text}, weights)
    for node in (node for node in graph.nodes if node.name in weights and node.is_variable):
        # An export does not hold grad_req. These two marks are all that it keeps of freezing.
        if node.attributes.get("__init__", "").startswith("Constant_"):
            export.constants.add(node.name)
        for key in ("lr_mult", "wd_mult"):
            factor = node.attributes.get(f"__{key}__", node.attributes.get(key, "1"))
            with suppress(ValueError):  # It is no number.
                export.note_factor(node.name, key, float(factor))
    return export
