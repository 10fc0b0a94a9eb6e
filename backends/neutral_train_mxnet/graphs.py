"""MXNet's operators and graphs as plain data, which can be searched and edited."""

import ctypes
import json
from collections.abc import Iterable
from typing import Any

from mxnet import sym
from mxnet.base import _LIB, c_str, check_call

Json = dict[str, Any]


def to_json(symbol: sym.Symbol) -> Json:
    graph: Json = json.loads(symbol.tojson(remove_amp_cast=False))
    return graph


def to_symbol(graph: Json) -> sym.Symbol:
    return sym.load_json(json.dumps(graph, ensure_ascii=False))


def names_by_handle(operators: Iterable[str]) -> dict[int | None, str]:
    """An eager call names its operator only by this handle."""
    handle, names = ctypes.c_void_p(), {}
    for name in operators:
        check_call(_LIB.NNGetOpHandle(c_str(name), ctypes.byref(handle)))
        names[handle.value] = name
    return names
