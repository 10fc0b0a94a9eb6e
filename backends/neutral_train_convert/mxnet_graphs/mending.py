"""Runs an operator whose CPU kernel leaves outputs unwritten on the inputs that it does handle.

There is no other way to a repeatable result. The values still come from MXNet's own kernel.
"""

from collections.abc import Callable
from typing import Any
from unittest.mock import patch

from mxnet import nd

from neutral_train_mxnet.graphs import Json, names_by_handle
from neutral_train_mxnet.substitution.eager import eager_call
from neutral_train_mxnet.substitution.graph import GraphRewrite, Inputs
from neutral_train_mxnet.substitution.regions import RULES


def mended(graph: Json) -> Json:
    if not any(node["op"] in RULES for node in graph["nodes"]):
        return graph
    return GraphRewrite(graph, RULES, Inputs({}, {}, lambda _: False), True).graph or graph


def mending(invoke: Callable[..., Any]) -> Callable[..., Any]:
    """The same for eager calls, as a stand-in for MXNet's `_imperative_invoke`."""
    names = names_by_handle(RULES)

    def invoked(handle: int, arrays: Any, keys: Any, texts: Any, *rest: Any) -> Any:
        if handle not in names:
            return invoke(handle, arrays, keys, texts, *rest)
        call = eager_call(names[handle], arrays, dict(zip(keys, map(str, texts), strict=True)))
        with patch.object(nd.register, "_imperative_invoke", invoke):
            return RULES[call.operator](call)

    return invoked
