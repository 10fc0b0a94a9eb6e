"""Reads MXNet's symbol JSON. All of it is data: nothing in it is evaluated."""

import json
from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from neutral_train.errors import ConversionError
from neutral_train_convert.loop_body import BODY, body_text

Edge = tuple["Node", int]  # A node, and which of its outputs.


@dataclass(eq=False)
class Node:
    op: str
    name: str
    attributes: dict[str, str]
    inputs: list[Edge]

    @property
    def is_variable(self) -> bool:
        return self.op == "null"

    @property
    def rule_name(self) -> str:
        return f"Custom:{self.attributes.get('op_type')}" if self.op == "Custom" else self.op


@dataclass
class Graph:
    nodes: list[Node]  # Each after its inputs.
    outputs: list[Edge]


def parse_graph(text: str, origin: str) -> Graph:
    try:
        content = json.loads(text)
        nodes: list[Node] = []
        for entry in content["nodes"]:
            nodes.append(_node(entry, nodes))
        graph = Graph(nodes, [_edge(entry, nodes) for entry in content["heads"]])
    except (ValueError, KeyError, TypeError, AttributeError, RecursionError) as error:
        reason = f"it lacks {error}" if isinstance(error, KeyError) else error
        raise ConversionError(
            f"{origin} is not a whole MXNet symbol file: {reason}. `net.export(...)` writes one."
        ) from None
    if not graph.outputs:
        raise ConversionError(f"{origin} holds a graph with no output.")
    return graph


def _node(entry: Mapping[str, Any], earlier: list[Node]) -> Node:
    if not isinstance(entry["op"], str) or not isinstance(entry["name"], str):
        raise ValueError(f"node {len(earlier)} has no name or no operator")
    attributes = {}
    for key in ("param", "attr", "attrs"):  # As older and newer versions spell it.
        attributes.update({name: str(value) for name, value in entry.get(key, {}).items()})
    inputs = [_edge(each, earlier) for each in entry["inputs"]]
    if entry.get("subgraphs"):
        attributes[BODY] = body_text(entry["subgraphs"][0])
    return Node(entry["op"], entry["name"], attributes, inputs)


def _edge(entry: list[Any], earlier: list[Node]) -> Edge:
    index, output, *_ = entry
    are_integers = type(index) is int and type(output) is int
    if not (are_integers and 0 <= index < len(earlier) and output >= 0):
        raise ValueError(f"{entry!r:.40} refers to no earlier node")
    return earlier[index], output


def share_nodes(first: Graph, second: Graph) -> Graph:
    """Return `second`, made of the nodes of `first` wherever they compute the same."""

    def keys(graph: Graph, replaced: Mapping[Node, Node]) -> Iterator[tuple[Node, Any]]:
        seen: Counter[Any] = Counter()  # Two equal dropouts of one input are still two.
        for node in graph.nodes:
            inputs = tuple((replaced.get(source, source), n) for source, n in node.inputs)
            call = (node.op, inputs, *sorted(node.attributes.items()))
            key = node.name if node.is_variable else call
            seen[key] += 1
            yield node, (key, seen[key])

    known = {key: node for node, key in keys(first, {})}
    replaced: dict[Node, Node] = {}
    for node, key in keys(second, replaced):
        inputs = [(replaced[source], n) for source, n in node.inputs]
        replaced[node] = known.get(key) or Node(node.op, node.name, node.attributes, inputs)
    return Graph(list(replaced.values()), [(replaced[node], n) for node, n in second.outputs])
