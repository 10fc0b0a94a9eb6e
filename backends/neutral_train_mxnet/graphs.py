"""MXNet's operators and graphs as plain data, which can be searched and edited."""

import ctypes
import json
from collections.abc import Iterable

from mxnet import sym
from mxnet.base import _LIB, c_str, check_call

from neutral_train_mxnet_entry.symbol_json import Json as Json


def to_json(symbol: sym.Symbol) -> Json:
    graph: Json = json.loads(symbol.tojson(remove_amp_cast=False))
    return graph


def to_symbol(graph: Json) -> sym.Symbol:
    return sym.load_json(json.dumps(graph, ensure_ascii=False))


def without_types(graph: Json) -> Json:
    """An export fixes each weight's type, so it would run in no other."""
    for node in graph["nodes"]:
        node.get("attrs", {}).pop("__dtype__", None)
    return graph


def names_by_handle(operators: Iterable[str]) -> dict[int | None, str]:
    """An eager call names its operator only by this handle."""
    handle, names = ctypes.c_void_p(), {}
    for name in operators:
        check_call(_LIB.NNGetOpHandle(c_str(name), ctypes.byref(handle)))
        names[handle.value] = name
    return names
