"""Undoes what a step does to the objects that it can reach. Each of them keeps its identity."""

import inspect
from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from typing import Any

import numpy as np

from neutral_train.backend.patching import remembered
from neutral_train.backend.registry import backend_of, backend_of_array
from neutral_train.data.loader_state import LoaderGenerators, is_rng
from neutral_train.debug.model_probe import ModelProbe

_SIGNS_OF_STATE = ("state_dict", "step", "reset", "__call__")
_MOST_ITEMS_TO_ENTER = 10_000  # A longer container holds data.


@contextmanager
def undone(roots: Iterable[Any], leave_out: Iterable[Any]) -> Iterator[None]:
    """Inside, models run on copies. Optimizers, counters and generators are put back after."""
    found = _Reachable(roots, leave_out)
    probes = list(map(ModelProbe, found.models))
    before = _parameters(probes)
    in_models = {id(a) for probe in probes for a in (*probe.model.state().values(), *before)}
    generators = LoaderGenerators({str(n): rng for n, rng in enumerate(found.rngs)})
    with ExitStack() as undo:
        undo.callback(generators.load_state_dict, generators.state_dict())
        undo.enter_context(remembered(found.objects))
        for container in found.containers:
            undo.callback(_refill, container, container.copy())
        for array in found.arrays:
            if id(array) not in in_models:
                backend = backend_of(array)
                undo.callback(
                    _assign, array, backend.arrays.copy(array) if backend else array.copy()
                )
        for probe in probes:
            undo.enter_context(_scratch_for_training(probe))
        # The copy of a lazy parameter is another object, and the optimizers must train that.
        pairs = zip(before, _parameters(probes), strict=True)
        copies = {id(old): new for old, new in pairs if new is not old}
        for container in found.containers if copies else ():
            items = container.items() if isinstance(container, dict) else enumerate(container)
            for key, item in list(items):
                if id(item) in copies and isinstance(container, (list, dict)):
                    container[key] = copies[id(item)]
        yield


@contextmanager
def _scratch_for_training(probe: ModelProbe) -> Iterator[None]:
    """The optimizer may need a setting that inspection switches off, such as sparse gradients."""
    settings = [
        (layer, {k: v for k, v in vars(layer).items() if v is True and not k.startswith("_")})
        for layer in probe.layers.values()
    ]
    with probe.inspector.scratch():
        for layer, own in settings:
            vars(layer).update(own)
        yield


def _parameters(probes: list[ModelProbe]) -> list[Any]:
    return [each.native for probe in probes for each in probe.model.parameters().values()]


def _refill(container: Any, content: Any) -> None:
    container.clear()
    (container.update if isinstance(container, (dict, set)) else container.extend)(content)


def _assign(array: Any, values: Any) -> None:
    if (backend := backend_of(array)) is None:
        array[...] = values
        return
    with suppress(RuntimeError):  # What cannot be written to has not been written to.
        backend.arrays.assign([array], [values])


class _Reachable:
    """What may hold training state. Data, writers and connections are not entered."""

    def __init__(self, roots: Iterable[Any], leave_out: Iterable[Any]) -> None:
        self.models: list[Any] = []
        self.objects: list[Any] = []
        self.containers: list[Any] = []
        self.arrays: list[Any] = []
        self.rngs: list[Any] = []
        seen = {id(each): each for each in leave_out}
        waiting = deque((root, True) for root in roots)
        while waiting:
            node, is_state = waiting.popleft()
            if id(node) not in seen:
                seen[id(node)] = node
                waiting.extend(self._visit(node, is_state))

    def _visit(self, node: Any, is_state: bool) -> list[tuple[Any, bool]]:
        """Return what `node` holds, and whether that is known to be state."""
        backend, kind = backend_of(node), type(node)
        if backend and backend.is_model(node):
            self.models.append(node)
        elif is_rng(node):
            self.rngs.append(node)
        elif backend_of_array(node) or (
            kind is np.ndarray and node.flags.owndata and node.flags.writeable
        ):
            self.arrays.append(node)
        elif isinstance(node, tuple) or _is_container(node):
            self.containers += [] if isinstance(node, tuple) else [node]
            items = node.values() if isinstance(node, dict) else node
            return [(item, is_state) for item in items if len(node) <= _MOST_ITEMS_TO_ENTER]
        elif inspect.isroutine(node) or kind is partial:
            return [(each, False) for each in _used_by(node)]
        elif isinstance(getattr(node, "__dict__", None), dict) and _has_state(node, is_state):
            self.objects.append(node)
            return [(value, backend is not None) for value in vars(node).values()]
        return []


def _is_container(node: Any) -> bool:
    is_plain = type(node).__module__ in ("builtins", "collections")
    return is_plain and isinstance(node, (list, dict, set, deque))


def _has_state(node: Any, is_known: bool) -> bool:
    kind = type(node)
    if inspect.ismodule(node) or hasattr(kind, "__iter__") or hasattr(kind, "__getitem__"):
        return False
    has_signs = any(callable(inspect.getattr_static(node, name, None)) for name in _SIGNS_OF_STATE)
    return is_known or has_signs or kind.__module__.startswith("neutral_train")


def _used_by(function: Any) -> list[Any]:
    """A step may name a second model or optimizer as a variable of the script."""
    if isinstance(function, partial):
        return [function.func, *function.args, *function.keywords.values()]
    if inspect.ismethod(function):
        return [function.__self__, function.__func__]
    named: list[Any] = []
    with suppress(TypeError, ValueError):  # It is built in, or a variable has no value yet.
        variables = inspect.getclosurevars(function)
        named = [*variables.nonlocals.values(), *variables.globals.values()]
    return [x for x in named if is_rng(x) or (backend_of(x) and not backend_of_array(x))]
