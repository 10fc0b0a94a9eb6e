"""Temporary changes to the attributes of layers and parameters."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any


@contextmanager
def attribute(owner: object, name: str, value: Any) -> Iterator[None]:
    """Set an attribute on the instance, past the checks of a framework's `__setattr__`."""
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
    """Put back each owner's class and attributes, and what its plain containers held."""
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
