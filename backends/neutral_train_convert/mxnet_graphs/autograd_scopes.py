"""Writes `autograd.pause()` and `predict_mode()` into a trace, as symbols know nothing of them.

Only in code that runs on arrays. Inside a hybridized block they have no effect in MXNet either.
"""

import json
from collections.abc import Mapping
from typing import NamedTuple

from mxnet import autograd

from neutral_train_mxnet.graphs import Json
from neutral_train_mxnet_entry.symbol_json import pruned


class Scope(NamedTuple):
    is_recording: bool
    is_training: bool


def present_scope() -> Scope:
    return Scope(bool(autograd.is_recording()), bool(autograd.is_training()))


def with_scopes(graph: Json, outer: Scope, scopes: Mapping[int, Scope]) -> Json:
    """`scopes` holds, by their numbers, the nodes that were made in another one than `outer`."""
    if not scopes:
        return graph
    nodes = graph["nodes"]
    for number, scope in scopes.items():
        _follow_the_mode(nodes[number], outer, scope)
    paused = {n for n, scope in scopes.items() if outer.is_recording and not scope.is_recording}
    stops: dict[tuple[int, int], list[int]] = {}

    def stopped(edge: list[int]) -> list[int]:
        source, key = nodes[edge[0]], (edge[0], edge[1])
        if edge[0] not in paused or source["op"] == "BlockGrad":
            return edge
        if key not in stops:
            stops[key] = [len(nodes), 0, 0]
            name = f"{source['name']}_paused{edge[1]}"
            nodes.append({"op": "BlockGrad", "name": name, "inputs": [edge]})
        return stops[key]

    for number, node in enumerate(list(nodes)):
        if number not in paused:
            node["inputs"] = list(map(stopped, node["inputs"]))
    return pruned(graph, list(map(stopped, graph["heads"])))


def with_norms_of(training: str, evaluation: str) -> str:
    """Freeze in evaluation's graph the norms that are frozen in training, so each is one layer."""

    def norms(graph: Json) -> dict[str, Json]:
        nodes = graph["nodes"]
        return {nodes[n["inputs"][3][0]]["name"]: n for n in nodes if "BatchNorm" in n["op"]}

    graph, frozen = json.loads(evaluation), norms(json.loads(training))
    unlike = [
        node
        for mean, node in norms(graph).items()
        if mean in frozen and _is_frozen(frozen[mean]) and not _is_frozen(node)
    ]
    for node in unlike:
        node.setdefault("attrs", {})["use_global_stats"] = "True"
    return json.dumps(graph, indent=2) if unlike else evaluation


def _is_frozen(norm: Json) -> bool:
    return norm.get("attrs", {}).get("use_global_stats") in ("True", "1")


def _follow_the_mode(node: Json, outer: Scope, scope: Scope) -> None:
    settings = node.setdefault("attrs", {})
    if "BatchNorm" in node["op"] and not _is_frozen(node):
        if scope.is_training:
            raise ValueError(
                f"{node['name']} takes its batch's statistics under autograd.pause or train_mode, "
                "and would keep none. Leave that scope out, or use use_global_stats=True"
            )
        settings |= {"use_global_stats": "True"} if outer.is_training else {}
    elif scope.is_training == outer.is_training or not float(
        settings.get("p", "Drop" in node["op"])
    ):
        return
    elif node["op"] == "Dropout" and scope.is_training:
        settings["mode"] = "always"
    elif node["op"] == "Dropout" and settings.get("mode") != "always":
        node.update(op="_copy", attrs={})
    elif node["op"] == "RNN":
        if scope.is_training:
            raise ValueError(f"{node['name']} has dropout under autograd.train_mode")
        settings["p"] = "0"
