"""The walk over nested batches: mappings, lists, tuples, namedtuples and dataclasses."""

import copy
import dataclasses
from collections import deque
from collections.abc import Callable, Iterator, Mapping, MutableMapping
from types import SimpleNamespace
from typing import Any


def children(node: Any) -> list[tuple[Any, Any]] | None:
    """Return a container's (key, child) pairs, or None for a leaf."""
    if isinstance(node, (list, tuple, deque)):
        return list(enumerate(node))
    if isinstance(node, Mapping):
        return list(node.items())
    if isinstance(node, SimpleNamespace):
        return list(vars(node).items())
    if dataclasses.is_dataclass(node) and not isinstance(node, type):
        names = [field.name for field in dataclasses.fields(node)]
        return [(name, getattr(node, name)) for name in names if hasattr(node, name)]
    return None


def rebuild(node: Any, pairs: list[tuple[Any, Any]]) -> Any:
    """Return a container of `node`'s type that holds `pairs`. `node` is left as it was."""
    if isinstance(node, (list, tuple, deque)):
        values = [value for _, value in pairs]
        if isinstance(node, deque):
            return deque(values, node.maxlen)
        return type(node)(*values) if hasattr(node, "_fields") else type(node)(values)
    if isinstance(node, MutableMapping):
        # Copying keeps what a constructor would lose, such as a defaultdict's factory.
        mapping = copy.copy(node)
        if not isinstance(node, dict):
            _unshare_storage(mapping)
        for key, value in pairs:
            mapping[key] = value
        return mapping
    if isinstance(node, Mapping):
        return type(node)(dict(pairs))  # type: ignore[call-arg]
    clone = copy.copy(node)
    for name, value in pairs:
        object.__setattr__(clone, name, value)  # Works on frozen dataclasses too.
    return clone


def own_entries(batch: Any) -> Any:
    """Return a dict batch as one that a step may take entries out of, and any other as it is."""
    return rebuild(batch, list(batch.items())) if isinstance(batch, Mapping) else batch


def _unshare_storage(mapping: object) -> None:
    """A shallow copy of a hand-written mapping still shares the dict inside it."""
    attributes = getattr(mapping, "__dict__", {})
    for name, value in attributes.items():
        if isinstance(value, dict):
            attributes[name] = copy.copy(value)


def map_leaves(function: Callable[[Any], Any], node: Any) -> Any:
    """Return `node` in the same containers, with `function` applied to each of its leaves."""
    pairs = children(node)
    if pairs is None:
        return function(node)
    mapped = [(key, map_leaves(function, child)) for key, child in pairs]
    unchanged = all(new is old for (_, new), (_, old) in zip(mapped, pairs, strict=True))
    return node if unchanged else rebuild(node, mapped)


def leaves(node: Any) -> Iterator[Any]:
    """Yield what `node` holds, through its mappings, sequences and dataclasses."""
    pairs = children(node)
    if pairs is None:
        yield node
    for _, child in pairs or ():
        yield from leaves(child)


def leaves_with_paths(node: Any, path: str) -> Iterator[tuple[str, Any]]:
    """Name each leaf as Python would reach it, such as `batch[0]['image']`."""
    pairs = children(node)
    if pairs is None:
        yield path, node
    is_indexed = isinstance(node, (list, tuple, deque, Mapping))
    for key, child in pairs or ():
        if hasattr(node, "_fields"):
            step = f".{node._fields[key]}"
        else:
            step = f"[{key!r}]" if is_indexed else f".{key}"
        yield from leaves_with_paths(child, path + step)
