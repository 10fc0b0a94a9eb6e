"""Walks over a Gluon block's children and parameters."""

from collections.abc import Iterator
from typing import Any

Block = Any
Parameter = Any


def walk(block: Block, prefix: str = "") -> Iterator[tuple[str, Block]]:
    """Yield `block` and its descendants, each with the prefix of its parameters' names."""
    yield prefix, block
    for name, child in block._children.items():
        yield from walk(child, f"{prefix}{name}.")


def all_parameters(block: Block) -> dict[str, Parameter]:
    """Name every parameter by structure. A shared one appears under each of its names.

    Gluon's own names hold creation counters (`dense7_`), which differ from run to run.
    """
    named = {
        prefix + name: parameter
        for prefix, child in walk(block)
        for name, parameter in child._reg_params.items()
    }
    # Parameters made with `self.params.get` but never assigned to an attribute.
    seen = set(named.values())
    for prefix, child in walk(block):
        for name, parameter in child.params.items():
            if parameter not in seen:
                seen.add(parameter)
                named[prefix + name.removeprefix(child.params.prefix)] = parameter
    return named


def distinct_parameters(block: Block) -> dict[str, Parameter]:
    """Like `all_parameters`, with a shared parameter under its first name only."""
    first_names: dict[Parameter, str] = {}
    for name, parameter in all_parameters(block).items():
        first_names.setdefault(parameter, name)
    return {name: parameter for parameter, name in first_names.items()}


def has_fresh_gradient(parameter: Parameter) -> bool:
    """Whether a backward pass has reached it since its last update."""
    return parameter._grad is not None and bool(parameter._data[0]._fresh_grad)
