"""A seed that is applied only if MXNet then draws a random number.

MXNet's generators can be seeded but not read, so an exact resume needs a new seed at each step.
Seeding queues about 1.5 ms of work, more than a small model's whole step. So the seed waits here
until an operator or a graph that draws is about to run.
"""

import functools
import json
import re
from collections.abc import Callable
from typing import Any

import mxnet as mx

from neutral_train_mxnet.blocks import Block
from neutral_train_mxnet.graphs import names_by_handle

_MAY_DRAW = re.compile(
    r"random_(?!pdf)|sample|shuffle|^(Dropout|Custom|RNN|LeakyReLU)$"
    r"|^_npi_(bernoulli|choice|exponential|gamma|gumbel|logistic|multinomial|normal|pareto|powerd"
    r"|rayleigh|uniform|weibull)(_n)?$"
)

_waiting: int | None = None
_seed_now = mx.random.seed


def waiting() -> int | None:
    return _waiting


def set_waiting(seed: int | None) -> None:
    global _waiting
    if seed is not None:
        _watch_for_draws()
    _waiting = seed


def _apply() -> None:
    global _waiting
    seed, _waiting = _waiting, None
    if seed is not None:
        _seed_now(seed)


def _draws(operator: str, settings: dict[str, Any]) -> bool:
    if operator == "RNN":
        return float(settings.get("p", 0)) > 0
    if operator == "LeakyReLU":
        return settings.get("act_type") == "rrelu"
    return _MAY_DRAW.search(operator) is not None


@functools.cache
def _watch_for_draws() -> None:
    """Wrap the two calls that all operators go through. They do nothing new unless a seed waits."""
    register, block = mx.ndarray.register, mx.gluon.HybridBlock
    register._imperative_invoke = _watched_operator(register._imperative_invoke)
    block._call_cached_op = _watched_graph(block._call_cached_op)

    @functools.wraps(_seed_now)
    def seed(*args: Any, **kwargs: Any) -> None:
        set_waiting(None)  # The user's own seed is the later word.
        _seed_now(*args, **kwargs)

    mx.random.seed = seed


def _watched_operator(invoke: Callable[..., Any]) -> Callable[..., Any]:
    suspects = names_by_handle(filter(_MAY_DRAW.search, mx.operator.get_all_registered_operators()))

    def watched(handle: int, arrays: Any, keys: Any, values: Any, *rest: Any) -> Any:
        if handle in suspects and _draws(suspects[handle], dict(zip(keys, values, strict=True))):
            _apply()
        return invoke(handle, arrays, keys, values, *rest)

    return watched


def _watched_graph(call: Callable[..., Any]) -> Callable[..., Any]:
    def watched(block: Block, *args: Any) -> Any:
        if _waiting is not None:
            if block._cached_op is None:
                block._build_cache(*args)
            if _trace_draws(block):
                _apply()
        return call(block, *args)

    return watched


def _trace_draws(block: Block) -> bool:
    """By identity: a block holds one graph for each mode, and they come and go."""
    graph, recent = block._cached_graph[1], block.__dict__.setdefault("_graphs_that_draw", [])
    for seen, draws in recent:
        if seen is graph:
            return bool(draws)
    draws = graph_draws(json.loads(graph.tojson()))
    recent[:] = [(graph, draws), *recent[:7]]
    return draws


def graph_draws(graph: dict[str, Any]) -> bool:
    return any(
        _draws(node["op"], node.get("attrs", {}))
        or any(map(graph_draws, node.get("subgraphs", ())))
        for node in graph["nodes"]
    )
