"""A trainable block from a symbol file."""

import logging
import warnings
from pathlib import Path
from typing import Any

import mxnet as mx
from mxnet import autograd, gluon, nd, sym

from neutral_train.errors import CheckpointError, UsageError
from neutral_train_mxnet.graphs import to_symbol, without_types
from neutral_train_mxnet.numpy_mode import in_users_mode
from neutral_train_mxnet.substitution.heads import Prediction
from neutral_train_mxnet.substitution.provenance import listed, tag_predictions
from neutral_train_mxnet_entry.gate_weights import Weights
from neutral_train_mxnet_entry.symbol_file import Outputs, StrPath, SymbolFile, Weight
from neutral_train_mxnet_entry.symbol_json import Json, pruned

_log = logging.getLogger("neutral_train")


def load(
    symbol_file: StrPath, params_file: StrPath | None, output: Outputs, needs_weights: bool = True
) -> "SymbolModel":
    symbol = SymbolFile(symbol_file, output)
    if not needs_weights and params_file is None:
        found = symbol.params_files()  # They tell constants from inputs, whichever the epoch.
        return SymbolModel(symbol, symbol.as_in_the_graph(_read(found[-1]) if found else {}))
    stored = symbol.as_in_the_graph(_read(path := symbol.params_file(params_file)))
    symbol.refuse_missing(stored, path)
    model = SymbolModel(symbol, stored)
    for note in symbol.plain.notes:
        _log.warning("%s", note)
    return model


def _read(path: Path) -> Weights:
    if not path.is_file():
        raise CheckpointError(f"There is no weights file at {path}.")
    try:
        with mx.util.np_array(False), mx.util.np_shape(False):
            stored = nd.load(str(path))
    except mx.MXNetError:
        try:  # NumPy mode writes another format, which only it reads.
            with mx.util.np_shape(True):
                stored = nd.load(str(path))
        except mx.MXNetError:
            raise CheckpointError(
                f"{path} is no whole .params file. For another kind, load the model with its own "
                ".params file, and then call nt.load_weights."
            ) from None
    return {name: a.asnumpy() for name, a in stored.items()} if isinstance(stored, dict) else {}


class SymbolModel(gluon.SymbolBlock):
    """A graph whose loss heads give logits in training. Its weights keep the graph's names."""

    def __init__(self, symbol: SymbolFile, stored: Weights) -> None:
        inputs, weights = symbol.variables(stored)
        graph, self._in_training = _both_modes(symbol)
        try:
            outputs = in_users_mode(to_symbol(without_types(graph)))
            with warnings.catch_warnings():  # Of the types that it cannot infer. The file has them.
                warnings.simplefilter("ignore")
                super().__init__(outputs, [in_users_mode(sym.var(name)) for name in inputs])
        except mx.MXNetError as error:
            reason = str(error).strip().splitlines()[-1]
            raise UsageError(f"MXNet cannot load {symbol.path}: {reason}") from error
        self._saved_graph, self._input_names = symbol.graph, inputs
        heads = map(symbol.plain.logits.get, range(len(self._in_training)))
        self._marks = [None if head is None else _mark(head) for head in heads]
        self._reg_params = dict(self._params.items())  # Gluon would drop what the names share.
        for_biases = _needed_by_biases(graph, weights)
        for name, parameter in self._reg_params.items():
            parameter.lr_mult, parameter.wd_mult, is_constant = weights[name]
            # Statistics are the only weights that Gluon has made without a gradient.
            parameter._differentiable = parameter.grad_req != "null" and not is_constant
            parameter.grad_req = "write" if parameter.lr_mult or name in for_biases else "null"
            if name in stored:
                array = in_users_mode(nd.array(stored[name], dtype=stored[name].dtype))
                parameter._load_init(array, mx.cpu(), cast_dtype=True, dtype_source="saved")

    def forward(self, *args: Any) -> Any:
        if len(args) != len(self._input_names):
            raise TypeError(
                f"The graph takes {len(self._input_names)} inputs "
                f"({', '.join(self._input_names)}), but {len(args)} were given"
            )
        every = listed(super().forward(*args))
        is_training = autograd.is_training()
        outputs = [
            every[n] for n in (self._in_training if is_training else range(len(self._marks)))
        ]
        if not is_training and isinstance(outputs[0], nd.NDArray):
            tag_predictions(outputs, self._marks)  # So that a loss for logits refuses them.
        return outputs[0] if len(outputs) == 1 else outputs

    def export(self, path: str, epoch: int = 0, remove_amp_cast: bool = True) -> None:
        """Write the graph with its heads, so that it loads as it did."""
        symbol = to_symbol(self._saved_graph)
        symbol.save(f"{path}-symbol.json", remove_amp_cast=remove_amp_cast)
        states = set(symbol.list_auxiliary_states())
        (mx.npx.save if mx.is_np_array() else nd.save)(
            f"{path}-{epoch:04d}.params",
            {f"{'aux' if n in states else 'arg'}:{n}": p._reduce() for n, p in self.params.items()},
        )


def _needed_by_biases(graph: Json, weights: dict[str, Weight]) -> set[str]:
    """oneDNN gives a dense layer's bias no gradient unless its weight gets one too."""
    nodes = graph["nodes"]
    layers = (n for n in nodes if n["op"] == "FullyConnected" and len(n["inputs"]) == 3)
    names = ([nodes[entry[0]]["name"] for entry in layer["inputs"]] for layer in layers)
    return {weight for _, weight, bias in names if bias in weights and weights[bias].lr_mult}


def _mark(head: Json) -> Prediction:
    return Prediction("SoftmaxOutput" if head["op"] == "Softmax" else head["op"], head["name"])


def _both_modes(symbol: SymbolFile) -> tuple[Json, list[int]]:
    """Return one graph with evaluation's outputs first, and the places of training's."""
    plain = symbol.plain
    heads = [*plain.eval_outputs]
    heads += [entry for entry in plain.train_outputs if entry not in plain.eval_outputs]
    return pruned(plain.graph, heads), list(map(heads.index, plain.train_outputs))
