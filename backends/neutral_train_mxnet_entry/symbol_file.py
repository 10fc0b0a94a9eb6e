"""A model as `Module.save_checkpoint` or `export` left it: a symbol file, and weights beside it."""

import glob
import os
import re
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from neutral_train.backend.helpers import listing
from neutral_train.errors import UsageError
from neutral_train_mxnet_entry.gate_weights import Weights, with_joined_gates
from neutral_train_mxnet_entry.loss_heads import without_heads
from neutral_train_mxnet_entry.symbol_json import cut, read_graph

StrPath = str | os.PathLike[str]
Outputs = str | Sequence[str] | None

_LAYER = re.compile(".*onvolution.*|FullyConnected|.*Embedding|.*Norm.*|LeakyReLU|RNN|UpSampling")
_WEIGHT = re.compile(r"(^|_)(weight|bias|gamma|beta|parameters|(moving|running)_(mean|var))$")
_DATA = re.compile(r"data(\d*)")
_LABEL = re.compile(r"(^|_)labels?\d*$")


class Weight(NamedTuple):
    """What a graph keeps of how a weight trained. It does not keep `grad_req`."""

    lr_mult: float
    wd_mult: float
    is_constant: bool


def find_symbol_file(name: str) -> Path | None:
    """Return the file that `name` is, or that it is the prefix of."""
    path = Path(name if name.endswith(".json") else f"{name}-symbol.json").expanduser()
    return path if name.endswith(".json") or os.path.isfile(path) else None


class SymbolFile:
    """`graph` is up to date and cut at `output`. `plain` is that graph without its loss heads."""

    def __init__(self, name: StrPath, output: Outputs = None) -> None:
        self.path = path = find_symbol_file(os.fspath(name)) or Path(name).expanduser()
        try:
            text = path.read_bytes().decode("utf-8-sig")
        except OSError as error:
            raise UsageError(f"Cannot read the symbol file {path}: {error.strerror}.") from None
        except ValueError:
            raise UsageError(
                f"{path} is not UTF-8 text. Give the symbol file first, and then the .params file."
            ) from None
        self.graph = read_graph(text, str(path))
        if output is not None:
            names = list(output) if isinstance(output, (list, tuple)) else [output]
            if not names or not all(isinstance(each, str) for each in names):
                raise UsageError(f"output is a layer's name or a list of them, not {output!r:.60}.")
            self.graph = cut(self.graph, list(map(str, names)), str(path))
        self.plain = without_heads(self.graph)

    def params_files(self) -> list[Path]:
        """Those beside it, by epoch."""
        pattern = f"{glob.escape(self._prefix)}-[0-9][0-9][0-9][0-9]*.params"
        found = (each for each in self.path.parent.glob(pattern) if self._epoch(each).isdecimal())
        return sorted(found, key=lambda each: int(self._epoch(each)))

    @property
    def _prefix(self) -> str:
        return self.path.stem.removesuffix("-symbol")

    def _epoch(self, params_file: Path) -> str:
        return params_file.stem[len(self._prefix) + 1 :]

    def params_file(self, given: StrPath | None) -> Path:
        if given is not None:
            return Path(given).expanduser()
        if len(found := self.params_files()) == 1:
            return found[0]
        names = listing([each.name for each in reversed(found)])
        seen = f"are several: {names}" if found else f"is no file like {self._prefix}-0000.params"
        raise UsageError(
            f"Which weights? Beside {self.path} there {seen}. Give --weights, or in Python "
            "params_file."
        )

    def as_in_the_graph(self, stored: Weights) -> Weights:
        """Return a file's arrays under the names that the graph takes them by."""
        named = {name.removeprefix("arg:").removeprefix("aux:"): a for name, a in stored.items()}
        variables = (self.graph["nodes"][n]["name"] for n in self.graph["arg_nodes"])
        return with_joined_gates(named, variables)

    def variables(self, stored: Collection[str]) -> tuple[list[str], dict[str, Weight]]:
        """Return the inputs, in the order of a call, and the weights, stored or not."""
        graph = self.plain.for_mode(False)  # A label that only a head took is gone.
        nodes = graph["nodes"]
        in_layers = {
            entry[0]
            for node in nodes
            if _LAYER.fullmatch(node["op"])
            for entry in node["inputs"][1:]
        }
        inputs, weights = {}, {}
        for number in graph["arg_nodes"]:
            name, marks = nodes[number]["name"], nodes[number]["attrs"]
            is_named_as_one = number in in_layers and _WEIGHT.search(name)
            # Some programs marked every variable, or saved a batch with the weights.
            is_marked = "__lr_mult__" in marks and not _LABEL.search(name)
            if (name in stored or is_named_as_one or is_marked) and not _DATA.fullmatch(name):
                is_constant = marks.get("__init__", "").startswith("Constant_")
                factors = (_factor(marks, key) for key in ("__lr_mult__", "__wd_mult__"))
                weights[name] = Weight(next(factors), next(factors), is_constant)
            else:
                inputs[name] = _place_in_call(name)
        return sorted(inputs, key=inputs.__getitem__), weights

    def refuse_missing(self, stored: Collection[str], params_file: Path) -> None:
        weights = self.variables(stored)[1]
        if missing := [name for name in weights if name not in stored]:
            advice = (
                "Are the files of one model? If those layers are new, cut the graph before them."
                if len(missing) < len(weights)
                else "Use the .params file that `net.export` or `save_checkpoint` wrote beside it; "
                "`save_parameters` names them otherwise."
            )
            names = listing([f"{name!r:.80}" for name in missing])
            raise UsageError(f"{params_file} lacks {names}, which {self.path} needs. {advice}")


def _factor(marks: Mapping[str, str], key: str) -> float:
    with suppress(ValueError):  # It is no number.
        return float(marks.get(key, 1))
    return 1


def _place_in_call(name: str) -> tuple[int, int]:
    """A graph lists its inputs in the order of their use. Gluon numbers them as they are passed."""
    if data := _DATA.fullmatch(name):
        return 0, int(data[1] or 0)
    return 1 + bool(_LABEL.search(name)), 0
