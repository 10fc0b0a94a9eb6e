"""What a node's JSON says in other places than the attributes where it is looked for."""

import json
import re
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from neutral_train_convert.graph import Node

BODY = "__body__"  # A loop's graph, as JSON.
_FACTOR = re.compile(r"(weight|bias|gamma|beta|parameters)_((?:lr|wd)_mult)")


def body_text(graph: Mapping[str, Any]) -> str:
    """Leave the names out. They hold counters, and two traces of one loop should be equal."""
    nodes = [
        {**node, "name": f"step{n}", "attrs": _without_marks(node.get("attrs", {}))}
        for n, node in enumerate(graph["nodes"])
    ]
    return json.dumps({"nodes": nodes, "heads": graph["heads"]}, sort_keys=True)


def _without_marks(attributes: Mapping[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in attributes.items() if not key.startswith("__")}


def pass_factors_to_weights(attributes: Mapping[str, str], inputs: "Sequence[Node]") -> None:
    """An old graph's layer has `weight_lr_mult`. MXNet moves it to the weight as it loads that."""
    for key, factor in attributes.items():
        if match := _FACTOR.fullmatch(key):
            place = 2 if match[1] in ("bias", "beta") else 1
            place += "num_deformable_group" in attributes  # The offsets come first.
            for weight in inputs[place : place + 1]:
                if weight.is_variable:
                    weight.attributes[f"__{match[2]}__"] = factor
