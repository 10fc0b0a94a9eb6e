"""The graphs whose gradients plain MXNet does not give, or gives wrongly.

A conversion is checked against MXNet's own operators, never against our substitutes for them.
"""

import json
from typing import Any

from mxnet import sym


def lacks_a_backward(nodes: list[Any], float_type: str) -> bool:
    """Whether the backward pass must not even be tried."""

    def lacks(node: dict[str, Any]) -> bool:
        if node["op"] == "Deconvolution":  # It would crash the process.
            return float_type == "float32" and nodes[node["inputs"][1][0]]["op"] != "null"
        if node["op"] == "SequenceLast":  # Its gradient is wrong, and differs from run to run.
            return True
        # An output layer of the Module API gives its loss's gradient, whatever it is handed.
        return bool(node["op"].endswith(("Output", "ModulatedDeformableConvolution")))

    return any(map(lacks, nodes))


def has_a_faulty_backward(graph: str) -> bool:
    """Whether the backward pass is known not always to be the derivative of the forward pass."""

    def is_faulty(node: dict[str, Any]) -> bool:
        attributes = node.get("attrs", {})
        pooling = attributes.get("pool_type"), attributes.get("pooling_convention")
        return (
            node["op"] in ("max", "min", "RNN")
            or attributes.get("act_type") in ("selu", "prelu")
            or (pooling == ("avg", "full") and attributes.get("global_pool") != "True")
        )

    return any(map(is_faulty, json.loads(sym.load_json(graph).tojson())["nodes"]))
