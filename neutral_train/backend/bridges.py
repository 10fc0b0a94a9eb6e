"""Finds the backend that trains one framework's model with another framework."""

from contextlib import suppress
from functools import cache
from typing import Any

from neutral_train.backend.contracts import Backend, Device
from neutral_train.backend.registry import backend_of_model, frameworks, get_backend
from neutral_train.errors import NeutralTrainError
from neutral_train.utils.checks import BadArgument, check_choice

ENTRY_POINT_GROUP = "neutral_train.bridges"


@cache
def bridges() -> dict[tuple[str, str], Any]:
    """Return the entry points, by the model's framework and the one that computes."""
    from importlib.metadata import entry_points

    found = ((each.name.partition("-on-"), each) for each in entry_points(group=ENTRY_POINT_GROUP))
    return {(own, other): each for (own, _, other), each in found}


def backend_for(model: object, name: str | None) -> Backend:
    """Return the backend that computes with the framework `name`. None is the model's own."""
    own = backend_of_model(model)
    if name is None or check_choice("backend", name, frameworks()) == own.name:
        return own
    if (point := bridges().get((own.name, name))) is None:
        titles = frameworks()[own.name].title, frameworks()[name].title
        message = "A {} model cannot be trained by {}. Leave `backend` out.".format(*titles)
        raise BadArgument(message, "backend")
    get_backend(name)  # Says how to install it.
    bridge: Backend = point.load()(model)
    return bridge


def resolve_device(backend: Backend, device: object) -> Device:
    """The error for a device that the backend lacks names a bridge that has it."""
    try:
        return backend.arrays.resolve_device(device)
    except BadArgument as error:
        for other in (other for own, other in bridges() if own == backend.name):
            if _has(other, device):
                title = frameworks()[other].title
                advice = f'{title} has that device: to train through it, pass backend="{other}".'
                raise BadArgument(f"{error} {advice}", "device") from None
        raise


def _has(name: str, device: object) -> bool:
    with suppress(NeutralTrainError):
        get_backend(name).arrays.resolve_device(device)
        return True
    return False
