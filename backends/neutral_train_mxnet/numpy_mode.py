"""MXNet's NumPy mode, in which arrays are `mx.np`'s and the operators of `mx.nd` refuse them.

The backend computes with `mx.nd` in both modes, on classic views of the user's arrays, and hands
back arrays of the user's kind. A view shares its array's memory and its place in autograd's graph.
"""

import functools
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, ParamSpec

import mxnet as mx

from neutral_train.backend.contracts import Array, Shape
from neutral_train.backend.helpers import attribute

Arguments = ParamSpec("Arguments")

_NumpyArray = mx.np.ndarray


def is_numpy(value: object) -> bool:
    return isinstance(value, _NumpyArray)


def classic(value: Any) -> Any:
    """View an `mx.np` array, or those in a list, as `mx.nd`'s. Anything else stays."""
    if not isinstance(value, _NumpyArray):
        return list(map(classic, value)) if type(value) is list else value
    view = value.as_nd_ndarray()
    vars(view.handle).update(vars(value.handle))  # What is known of where it came from.
    return view


def as_numpy(value: Any) -> Any:
    """View an array or a symbol, or those in a list, as `mx.np`'s."""
    return list(map(as_numpy, value)) if type(value) is list else value.as_np_ndarray()


def in_users_mode(value: Any) -> Any:
    """Return an array or a symbol of the kind that the user's code expects now."""
    return as_numpy(value) if mx.is_np_array() else value


def on_classic_views(function: Callable[Arguments, Array]) -> Callable[Arguments, Array]:
    """Let a function that is written for `mx.nd` take `mx.np` arrays, and then return one."""

    @functools.wraps(function)
    def viewed(*args: Any, **kwargs: Any) -> Array:
        if not any(map(is_numpy, (*args, *kwargs.values()))):
            return function(*args, **kwargs)
        return as_numpy(function(*map(classic, args), **{k: classic(v) for k, v in kwargs.items()}))

    return viewed


def known_shape(shape: Shape | None) -> Any:
    """A parameter's shape with 0 for an unknown length, which NumPy mode calls -1."""
    return shape and tuple(max(length, 0) for length in shape)


@contextmanager
def initialising_any_type() -> Iterator[None]:
    """In NumPy mode MXNet's initialisers draw float32, and fail on a parameter of another type."""

    def typed(draw: Callable[..., Array], *args: Any, **options: Any) -> Array:
        if (out := options.get("out")) is not None and len(args) < 4:
            options.setdefault("dtype", out.dtype)
        return draw(*args, **options)

    with ExitStack() as undo:
        for name in ("uniform", "normal"):
            draw = functools.partial(typed, getattr(mx.np.random, name))
            undo.enter_context(attribute(mx.np.random, name, draw))
        yield


def current_mode() -> tuple[bool, bool]:
    """Each thread has its own."""
    return mx.is_np_shape(), mx.is_np_array()


@contextmanager
def mode(shapes: bool, arrays: bool) -> Iterator[None]:
    # MXNet lets NumPy's shapes be switched off only while its arrays are.
    with mx.util.np_array(False), mx.util.np_shape(shapes), mx.util.np_array(arrays):
        yield
