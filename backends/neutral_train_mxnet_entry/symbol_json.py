"""MXNet's symbol JSON as plain data: checked, brought up to date and cut. Nothing is evaluated."""

import difflib
import json
import re
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from neutral_train.backend.helpers import listing
from neutral_train.errors import UsageError

Json = dict[str, Any]
Entry = list[int]  # A node's number, which of its outputs, and a version that MXNet counts.

_CURRENT = 10901  # MXNet reports on stderr each graph that it has to upgrade to this version.
_HINT = re.compile(r"(?:(\w+)_)?(ctx_group|lr_mult|wd_mult|force_mirroring|mirror_stage)")
_WEIGHT_SLOTS = {"weight": 1, "bias": 2, "gamma": 1, "beta": 2, "parameters": 1}
# Before 0.9 an operator's states were no inputs. By operator: its other inputs, and the states.
_STATES = {
    "BatchNorm": (3, ("moving_mean", "moving_var")),
    "CuDNNBatchNorm": (3, ("moving_mean", "moving_inv_var")),
    "IdentityAttachKLSparseReg": (1, ("moving_avg",)),
}


def read_graph(text: str, origin: str) -> Json:
    """Return the graph as today's MXNet would write it, whichever version since 0.8 did."""
    try:
        content = json.loads(text)
        nodes: list[Json] = []
        for node in content["nodes"]:
            nodes.append(_checked_node(node, len(nodes)))
        heads = [_checked_entry(entry, len(nodes)) for entry in content["heads"]]
        settings = dict(content.get("attrs", {}))
        version = int(settings.get("mxnet_version", ["int", 800])[1])
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError) as error:
        reason = f"it lacks {error}" if isinstance(error, KeyError) else error
        raise UsageError(
            f"{origin} is not a whole MXNet symbol file: {reason}. `net.export(...)` writes one."
        ) from None
    if not heads:
        raise UsageError(f"{origin} holds a graph with no output.")
    for node in list(nodes):
        _upgrade(node, nodes, version)
    settings["mxnet_version"] = ["int", max(version, _CURRENT)]
    return pruned({"nodes": nodes, "attrs": settings}, heads)


def _checked_node(node: Json, number: int) -> Json:
    if not isinstance(node["op"], str) or not isinstance(node["name"], str):
        raise ValueError(f"node {number} has no name or no operator")
    attributes = {**node.get("param", {}), **node.get("attrs", {})}
    for key, value in node.get("attr", {}).items():
        # Beside "param", these are the user's own marks, which the operator would refuse.
        is_a_mark = "param" in node and not _HINT.fullmatch(key) and not key.startswith("__")
        attributes[f"__{key}__" if is_a_mark else key] = value
    return {
        "op": node["op"],
        "name": node["name"],
        "attrs": {key: str(value) for key, value in attributes.items()},
        "inputs": [_checked_entry(entry, number) for entry in node["inputs"]],
        **({"subgraphs": node["subgraphs"]} if "subgraphs" in node else {}),
    }


def _checked_entry(entry: list[Any], num_earlier: int) -> Entry:
    number, output, version, *_ = *entry, 0
    if {type(number), type(output)} != {int} or not 0 <= number < num_earlier or output < 0:
        raise ValueError(f"{entry!r:.40} refers to no earlier node")
    return [number, output, int(version)]


def _upgrade(node: Json, nodes: list[Json], version: int) -> None:
    operator, attributes, inputs = node["op"], node["attrs"], node["inputs"]
    count, states = _STATES.get(operator, (0, ()))
    for state in states if len(inputs) == count else ():
        name = f"{node['name']}_{state}"
        inputs.append(append(nodes, "null", name))
    if version < 905 and operator in ("argmax", "argmin") and attributes.get("axis") == "-1":
        del attributes["axis"]  # It meant all axes.
    for hint in list(filter(None, map(_HINT.fullmatch, attributes))):
        value, slot = attributes.pop(hint[0]), _WEIGHT_SLOTS.get(hint[1], len(inputs))
        slot += "num_deformable_group" in attributes  # The offsets come first.
        if hint[1] is None:
            attributes.setdefault(f"__{hint[2]}__", value)
        elif slot < len(inputs):  # Such as `weight_lr_mult`, which is meant for that input.
            nodes[inputs[slot][0]]["attrs"][f"__{hint[2]}__"] = value


def append(nodes: list[Json], operator: str, name: str, *inputs: Entry, **attributes: str) -> Entry:
    """Add a node, and return its output. `pruned` puts it in its place."""
    nodes.append({"op": operator, "name": name, "attrs": attributes, "inputs": list(inputs)})
    return [len(nodes) - 1, 0, 0]


def pruned(graph: Json, heads: Iterable[Entry]) -> Json:
    """Return a copy with these outputs, and with the nodes that they need, in MXNet's order."""
    old, heads = graph["nodes"], list(heads)
    numbers: dict[int, int] = {}
    waiting = [entry[0] for entry in reversed(heads)]  # A graph may be deeper than Python's stack.
    while waiting:
        if unseen := [entry[0] for entry in old[waiting[-1]]["inputs"] if entry[0] not in numbers]:
            waiting += reversed(unseen)
        else:
            numbers.setdefault(waiting.pop(), len(numbers))

    def moved(entries: list[Entry]) -> list[Entry]:
        return [[numbers[number], *rest] for number, *rest in entries]

    nodes = [
        {**old[n], "attrs": dict(old[n].get("attrs", {})), "inputs": moved(old[n]["inputs"])}
        for n in numbers
    ]
    variables = [n for n, node in enumerate(nodes) if node["op"] == "null"]
    settings = graph.get("attrs", {})
    return {"nodes": nodes, "arg_nodes": variables, "heads": moved(heads), "attrs": settings}


class UnknownOutput(UsageError):
    pass


def cut(graph: Json, outputs: Sequence[str], origin: str) -> Json:
    """End the graph at these layers, named as in the file or as by `get_internals`."""
    return pruned(graph, [entry for name in outputs for entry in _entries(graph, name, origin)])


def _entries(graph: Json, name: str, origin: str) -> list[Entry]:
    nodes = graph["nodes"]
    layers = [(n, node) for n, node in enumerate(nodes) if node["op"] != "null"]
    stem, index = re.findall(r"^(.*?)(?:_output(\d*))?$", name, re.DOTALL)[0]
    for wanted, output in ((name, ""), (stem, index), (f"{stem}_fwd", index)):
        found = [(n, node) for n, node in layers if node["name"] == wanted]
        if len(found) > 1:
            raise UnknownOutput(
                f"{len(found)} layers of {origin} are named {wanted!r}. Cut at one next to it."
            )
        for n, node in found:
            count = node["attrs"].get("num_outputs", "1")
            every = range(int(count) if count.isdecimal() else 1)
            return [[n, k, 0] for k in ([int(output)] if output else every)]
    names = list(dict.fromkeys(node["name"] for _, node in layers))
    close = difflib.get_close_matches(stem, names, n=5, cutoff=0.7)
    close += [each for each in reversed(names) if stem.lower() in each.lower()]
    guess = f" Did you mean {listing(dict.fromkeys(close))}?" if close else ""
    raise UnknownOutput(
        f"{origin} has no layer {name!r}.{guess} Its last layers are "
        f"{listing(dict.fromkeys(_from_the_end(graph)), 10)}. `neutral-train summary` lists all."
    )


def _from_the_end(graph: Json) -> Iterator[str]:
    numbers = [entry[0] for entry in graph["heads"]]
    seen = set(numbers)
    for number in numbers:  # The list grows.
        if (node := graph["nodes"][number])["op"] != "null":
            yield node["name"]
            numbers += [entry[0] for entry in node["inputs"] if entry[0] not in seen]
            seen.update(entry[0] for entry in node["inputs"])
