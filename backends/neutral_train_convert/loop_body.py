"""Keeps a loop's graph among its node's attributes, so that equal loops have equal nodes."""

import json
from collections.abc import Mapping
from typing import Any

BODY = "__body__"


def body_text(graph: Mapping[str, Any]) -> str:
    """Leave the names out. They hold counters, and two traces of one loop should be equal."""
    nodes = [
        {**node, "name": f"step{n}", "attrs": _without_marks(node.get("attrs", {}))}
        for n, node in enumerate(graph["nodes"])
    ]
    return json.dumps({"nodes": nodes, "heads": graph["heads"]}, sort_keys=True)


def _without_marks(attributes: Mapping[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in attributes.items() if not key.startswith("__")}
