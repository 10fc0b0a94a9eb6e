"""Temporary changes to the attributes of layers and parameters."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any


@contextmanager
def attribute(owner: object, name: str, value: Any) -> Iterator[None]:
    """Set an attribute for the length of a `with`, past a framework's `__setattr__`.

    Args:
        owner: An object with a `__dict__`.
        name: The attribute's name.
        value: Its value inside.
    """
    own = vars(owner)
    had_one, before = name in own, own.get(name)
    own[name] = value
    try:
        yield
    finally:
        if had_one:
            own[name] = before
        else:
            own.pop(name, None)


@contextmanager
def remembered(owners: Iterable[object]) -> Iterator[None]:
    """On leaving, put back each owner's class and attributes, and what its containers held.

    Args:
        owners: Objects with a `__dict__`, such as a model's layers.
    """
    saved = [(owner, type(owner), dict(vars(owner))) for owner in owners]
    containers = [
        (value, value.copy())
        for _, _, attributes in saved
        for value in attributes.values()
        if type(value).__module__ in ("builtins", "collections") and isinstance(value, (dict, list))
    ]
    try:
        yield
    finally:
        for owner, kind, attributes in saved:
            if type(owner) is not kind:  # A lazy layer has become a plain one.
                object.__setattr__(owner, "__class__", kind)
            vars(owner).clear()
            vars(owner).update(attributes)
        for container, content in containers:
            container.clear()
            (container.update if isinstance(container, dict) else container.extend)(content)
