"""Finds the length that `zeros((0, 8))` leaves open, as the first state of an unrolled cell does.

MXNet infers it backwards, from the first array that the zeros meet. Here that array becomes their
input, so that the code can read its shape.
"""

import re
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence

from neutral_train_convert.graph import Edge, Graph, Node

LIKE_AXIS = "__like_axis__"  # The attribute that says which of that input's axes has the length.
_FILLED = ("_zeros", "_ones", "_full")
_ONE_SHAPE = re.compile(
    r"elemwise_\w+|_(plus|minus|mul|div|maximum|minimum)|add_n|where", re.IGNORECASE
)
_KEEPS_THE_SHAPE = re.compile(
    r"\w+(_s|S)calar|Activation|LeakyReLU|Dropout|Cast|BlockGrad|_copy|identity|\w+Norm"
    r"|(ones|zeros)_like|relu|sigmoid|tanh|clip"
)
_KEEPS_THE_BATCH = ("FullyConnected", "Convolution", "Pooling", "Flatten")


def bind_open_lengths(graph: Graph) -> Graph:
    """Give each such node its input, if there is one, and put the nodes in an order that fits."""
    nodes = graph.nodes
    unbound = {node: found for node in nodes if (found := _open_axis(node))}
    users = defaultdict(list)
    for node in nodes if unbound else ():
        for place, edge in enumerate(node.inputs):
            users[edge[0]].append((node, place))
    peers = {node: list(_peers(node, *found, users)) for node, found in unbound.items()}
    while peers:
        waiting = set(peers)  # What needs unbound zeros cannot tell their length.
        for node in nodes:
            if any(source in waiting for source, _ in node.inputs):
                waiting.add(node)
        ready = [
            (distance, node, edge, axis)
            for node, own in peers.items()
            for distance, (edge, axis) in enumerate(own)
            if edge[0] not in waiting
        ]
        if not ready:
            break
        # A far one would pull a later step of the cell forward.
        _, node, edge, axis = min(ready, key=lambda each: each[0])
        node.inputs, node.attributes[LIKE_AXIS] = [edge], str(axis)
        del peers[node]
        nodes = _inputs_first(nodes)
    return Graph(nodes, graph.outputs)


def inputs_in_mxnet(node: Node) -> list[Edge]:
    return [] if node.op in _FILLED else node.inputs


def _open_axis(node: Node) -> tuple[int, int] | None:
    """Return the axis and the rank, if one length is open."""
    if node.op not in _FILLED or node.inputs:
        return None
    lengths = re.findall(r"-?\d+", node.attributes.get("shape", ""))
    axes = [axis for axis, length in enumerate(lengths) if length in ("0", "-1")]
    return (axes[0], len(lengths)) if len(axes) == 1 else None


def _peers(
    start: Node, axis: int, rank: int, users: Mapping[Node, list[tuple[Node, int]]]
) -> Iterator[tuple[Edge, int]]:
    """Yield the arrays that must have the open length, and their axis for it. Near ones first."""
    reached, seen = [start], {start}
    for source in reached:
        for node, place in users[source]:
            if node.op == "RNN" and place > 1 and axis == 1:
                yield node.inputs[0], 1
            joins = _ONE_SHAPE.fullmatch(node.op) or (
                node.op == "Concat" and rank > 1 and _works_on_a_later_axis(node, axis)
            )
            if joins:
                # A condition may have fewer axes.
                edges = node.inputs[node.op == "where" :]
                yield from ((edge, axis) for edge in edges if edge[0] not in seen)
            keeps = place == 0 and (
                _KEEPS_THE_SHAPE.fullmatch(node.op)
                or (axis == 0 and node.op in _KEEPS_THE_BATCH)
                or (node.op == "SliceChannel" and rank > 1 and _works_on_a_later_axis(node, axis))
            )
            if (joins or keeps) and node not in seen:
                seen.add(node)
                reached.append(node)


def _works_on_a_later_axis(node: Node, axis: int) -> bool:
    own = node.attributes.get("dim" if node.op == "Concat" else "axis", "1")
    return int(own) > axis if own.isdecimal() else (own, axis) == ("-1", 0)


def _inputs_first(nodes: Sequence[Node]) -> list[Node]:
    done: dict[Node, None] = {}
    stack = list(reversed(nodes))
    while stack:
        missing = [source for source, _ in stack[-1].inputs if source not in done]
        if missing:
            stack += reversed(missing)
        else:
            done[stack.pop()] = None
    return list(done)
