"""A symbol as a dict of nodes, which can be edited, and back."""

import json
from typing import Any

from mxnet import sym

Json = dict[str, Any]


def to_json(symbol: sym.Symbol) -> Json:
    graph: Json = json.loads(symbol.tojson(remove_amp_cast=False))
    return graph


def to_symbol(graph: Json) -> sym.Symbol:
    return sym.load_json(json.dumps(graph, ensure_ascii=False))
