"""What a graph tells of its inputs, which exported files do not state."""

import re
from collections.abc import Iterator, Sequence

from neutral_train_convert.export import Export
from neutral_train_convert.graph import Graph, Node

_KEEPS_THE_RANK = re.compile("BatchNorm|Activation|Dropout|Cast|_copy|Pad|_scalar|elemwise")


def first_layers(graph: Graph, name: str) -> Iterator[Node]:
    """Yield the nodes that take the input, at once or after steps that keep its rank."""
    reached = {node for node in graph.nodes if node.is_variable and node.name == name}
    for node in graph.nodes:
        if node.inputs and node.inputs[0][0] in reached:
            yield node
            if _KEEPS_THE_RANK.search(node.op):
                reached.add(node)


def input_ranks(export: Export, graphs: Sequence[Graph]) -> dict[str, int]:
    """BatchNorm1d, 2d and 3d differ in the rank alone, and one may come before any convolution."""
    ranks = {}
    for graph in graphs:
        for node in graph.nodes:
            if node.is_variable and node.name not in export.weights:
                for layer in first_layers(graph, node.name):
                    kernel = layer.attributes.get("kernel", "").strip("([]), ")
                    if kernel and "onvolution" in layer.op:
                        ranks[node.name] = 3 + kernel.count(",")
    # A dense layer flattens whatever it gets, so a flat example says nothing of later inputs.
    return ranks | {name: rank for name, rank in export.ranks.items() if rank > 2}
