"""The settings of layers and optimizers, for the record of an experiment."""

import json
from typing import Any

from mxnet import gluon

from neutral_train_mxnet.blocks import Block

_BOOKKEEPING = frozenset(vars(gluon.HybridBlock(prefix="")))
_NO_SETTINGS = ("lr", "lr_scheduler", "num_update", "rescale_grad", "aggregate_num", "m_schedule")


def layer_attributes(layer: Block) -> dict[str, Any]:
    attributes = {
        name: value
        for name, value in vars(layer).items()
        if name not in _BOOKKEEPING and not isinstance(value, gluon.Parameter)
    }
    if isinstance(layer, gluon.nn.BatchNorm):  # A script swaps it for several ranks.
        attributes["type"] = "BatchNorm"
    if isinstance(layer, gluon.SymbolBlock):  # Without its names, which hold creation counters.
        nodes = json.loads(layer._cached_graph[1].tojson())["nodes"]
        operators = [(n["op"], n.get("attrs"), n["inputs"]) for n in nodes if n["op"] != "null"]
        attributes = {"graph": json.dumps(operators, sort_keys=True)}
    return attributes


def optimizer_settings(native_optimizer: Any) -> dict[str, Any]:
    if not isinstance(native_optimizer, gluon.Trainer):
        return {}
    own = vars(native_optimizer.optimizer).items()
    settings = {n: v for n, v in own if n not in _NO_SETTINGS and not isinstance(v, (dict, tuple))}
    multipliers = sorted((p.lr_mult, p.wd_mult) for p in native_optimizer._params)
    return settings | {"lr_mult and wd_mult": json.dumps(multipliers, default=float)}
