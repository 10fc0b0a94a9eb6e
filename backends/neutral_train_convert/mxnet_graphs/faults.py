"""What is known of MXNet's operators that bears on how they can be judged.

A conversion is checked against MXNet's own operators, never against our substitutes for them.
"""

import re
from collections.abc import Mapping
from typing import Any

from neutral_train_convert.graph import Node

_RANDOM = re.compile(
    "Dropout|_shuffle|_(random|sample)_(?!pdf).*|_npi_(uniform|normal|bernoulli|choice|multinomial"
    "|gamma|exponential|laplace|logistic|gumbel|pareto|rayleigh|weibull|powerd)(_n)?"
)
# On a CPU a recurrent layer ignores its dropout in float32 only. A norm must wait for no device.
_SETTINGS = {"RNN": {"p": "0"}, "_contrib_SyncBatchNorm": {"ndev": "1"}}
ADJUSTED = (*_SETTINGS, "Cast", "amp_cast")


def comparable(operator: str, settings: Mapping[str, Any]) -> dict[str, Any]:
    """Return the settings to run an operator with. Like the weights, 16 bits become 32."""
    kept = {name: value for name, value in settings.items() if name != "__dtype__"}
    if kept.get("dtype") in ("float16", "bfloat16"):
        kept["dtype"] = "float32"
    return kept | _SETTINGS.get(operator, {})


def is_random(operator: str) -> bool:
    return bool(_RANDOM.fullmatch(operator))


def has_a_faulty_backward(node: Node) -> bool:
    """Whether its backward pass is known not always to be the derivative of its forward pass."""
    attributes = node.attributes
    return (
        # An output layer of the Module API gives its loss's gradient, whatever it is handed.
        node.op.endswith(("Output", "DeformableConvolution"))
        or node.op in ("Softmax", "SoftmaxActivation", "RNN", "SequenceLast", "moments")
        or node.op in ("_npi_var", "_npi_std", "_npi_where_lscalar", "_npi_where_rscalar")
        or attributes.get("act_type") in ("selu", "prelu")
        or (node.op == "LeakyReLU" and attributes.get("slope", "").startswith("-"))
        or (attributes.get("pool_type"), attributes.get("pooling_convention")) == ("avg", "full")
    )


def lacks_a_backward(node: Node) -> bool:
    """Whether the backward pass must not even be tried: it would read memory that nobody wrote."""
    return node.op == "SequenceLast" and len(node.inputs) == 1


def computes_in_float32(node: Node) -> bool:
    """Whether float64 would gain nothing: it rounds coordinates or exponents, or is a user's."""
    return node.op in ("_contrib_BilinearResize2D", "_contrib_box_decode", "Custom")


def takes_boxes(node: Node) -> bool:
    """Whether its inputs mix classes, scores and corners, so that random values are not valid."""
    return bool(re.search("box_|MultiBox|Proposal", node.op))


def leaves_ties_open(node: Node) -> bool:
    """Whether it ranks its first input, and promises no order for equal values."""
    return bool(re.search("topk|argsort|Proposal", node.op))


def needs_a_gpu(node: Node) -> bool:
    """On a CPU, a recurrent layer ignores its lengths, and cannot train a projection."""
    has_lengths = node.attributes.get("use_sequence_length", "").lower() in ("true", "1")
    projects = node.attributes.get("projection_size", "None") != "None"
    return node.op == "RNN" and (has_lengths or projects)
