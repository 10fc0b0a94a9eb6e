"""Normalisation layers' running statistics: freezing them, and undoing a step's change."""

from mxnet import gluon

from neutral_train.backend.contracts import Array, Statistics
from neutral_train_mxnet.blocks import Block, distinct_parameters, walk
from neutral_train_mxnet.graphs import to_json, to_symbol


def is_norm(block: Block) -> bool:
    return any("Norm" in kind.__name__ for kind in type(block).__mro__)


def is_statistic(name: str) -> bool:
    return name.endswith(("running_mean", "running_var", "moving_mean", "moving_var"))


def blocks_with_statistics(model: Block) -> dict[str, Block]:
    return {
        prefix.removesuffix("."): block
        for prefix, block in walk(model)
        if isinstance(block, gluon.SymbolBlock)
        or "use_global_stats" in getattr(block, "_kwargs", ())
    }


def has_frozen_statistics(block: Block) -> bool:
    return "_own_global_stats" in vars(block) or "_own_graph" in vars(block)


def set_statistics_frozen(model: Block, frozen: bool) -> None:
    """Without this, a layer with no gradients would still use and update batch statistics."""
    for block in blocks_with_statistics(model).values():
        if isinstance(block, gluon.SymbolBlock):
            _set_graph_frozen(block, frozen)
            continue
        # Unfreezing gives back what the layer was built with.
        built_with = block.__dict__.pop("_own_global_stats", block._kwargs["use_global_stats"])
        if frozen:
            block._own_global_stats = built_with
        block._kwargs["use_global_stats"] = frozen or built_with


def _set_graph_frozen(block: Block, frozen: bool) -> None:
    """An imported graph has no layers to set, so it is swapped for an edited copy."""
    inputs, graph = block._cached_graph
    graph = block.__dict__.pop("_own_graph", graph)
    if frozen:
        block._own_graph = graph
        content = to_json(graph)
        for node in content["nodes"]:
            if "BatchNorm" in node["op"]:
                node.setdefault("attrs", {})["use_global_stats"] = "True"
        graph = to_symbol(content)
    block._cached_graph = inputs, graph
    block._clear_cached_op()


class MXNetStatistics(Statistics):
    def __init__(self, model: Block) -> None:
        named = distinct_parameters(model)
        self._statistics = {name: p for name, p in named.items() if is_statistic(name)}
        # MXNet's ReLU turns NaN into 0, so bad weights can hide behind a finite loss. Constants
        # are left out: a mask may hold infinities on purpose.
        self._watched = {
            name: p
            for name, p in named.items()
            if p._stype == "default" and (name in self._statistics or p.grad_req != "null")
        }
        self.saved: dict[str, Array] = {}

    def remember(self) -> None:
        for name, parameter in self._statistics.items():
            if name in self.saved:
                parameter._data[0].copyto(self.saved[name])
            elif parameter._data is not None:
                self.saved[name] = parameter._data[0].copy()

    def restore(self) -> None:
        for name, parameter in self._statistics.items():
            if name in self.saved:
                self.saved[name].copyto(parameter._data[0])
            elif parameter._data is not None:
                parameter._data[0][:] = 1 if name.endswith("var") else 0

    def watched(self) -> dict[str, Array]:
        return {name: p._data[0] for name, p in self._watched.items() if p._data is not None}
