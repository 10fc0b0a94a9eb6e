"""The state that a loader's samplers, dataset and transforms keep in their attributes."""

import random
from collections import deque
from collections.abc import Iterator, Mapping
from itertools import chain
from types import ModuleType
from typing import Any

import numpy as np

from neutral_train.backend.registry import backend_of, backend_of_array

_MAX_OBJECTS = 256
_MAX_ITEMS = 32  # A longer list holds samples, not samplers or transforms.
_SKIPPED_MODULES = (
    "multiprocessing",
    "threading",
    "logging",
    "pathlib",
    "pandas",
    "neutral_train.trainer",
)


def nested_objects(loader: Any) -> dict[str, Any]:
    """Return the loader and the objects that it holds, by a path such as ".dataset.transform"."""
    parts: dict[str, Any] = {}
    waiting, seen = deque([] if type(loader) in (list, tuple) else [("", loader)]), {id(loader)}
    while waiting and len(parts) < _MAX_OBJECTS:
        path, node = waiting.popleft()
        if isinstance(node, (list, tuple, dict)) and not hasattr(node, "__dict__"):
            held: Any = node.items() if isinstance(node, dict) else enumerate(node)
            held = held if len(node) <= _MAX_ITEMS else ()
        else:
            parts[path] = node
            held = getattr(node, "__dict__", {}).items()
        for name, child in held:
            if id(child) not in seen and _may_hold_state(child):
                seen.add(id(child))
                waiting.append((f"{path}.{name}", child))
    return parts


def _may_hold_state(value: object) -> bool:
    if isinstance(value, (list, tuple, dict)) or _is_rng(value):
        return True
    if isinstance(value, (type, ModuleType, Iterator)) or not hasattr(value, "__dict__"):
        return False
    return not type(value).__module__.startswith(_SKIPPED_MODULES) and not backend_of_array(value)


def _is_rng(value: object) -> bool:
    if isinstance(value, (random.Random, np.random.Generator, np.random.RandomState)):
        return not isinstance(value, random.SystemRandom)
    return type(value).__name__ == "Generator" and backend_of(value) is not None


def _rng_state(generator: Any) -> Any:
    if isinstance(generator, random.Random):
        return generator.getstate()
    if isinstance(generator, np.random.Generator):
        return generator.bit_generator.state
    if isinstance(generator, np.random.RandomState):
        return generator.get_state(legacy=False)
    return generator.get_state().numpy()


def _set_rng_state(generator: Any, state: Any) -> None:
    if isinstance(generator, random.Random):
        generator.setstate(state)
    elif isinstance(generator, np.random.Generator):
        generator.bit_generator.state = state
    elif (backend := backend_of(generator)) is None:
        generator.set_state(state)
    else:
        generator.set_state(backend.arrays.from_numpy(state, backend.arrays.resolve_device("cpu")))


def seed_rng(generator: Any, seed: int) -> None:
    if isinstance(generator, np.random.Generator):
        _set_rng_state(generator, type(generator.bit_generator)(seed).state)
    else:
        getattr(generator, "manual_seed", generator.seed)(seed)


class LoaderGenerators:
    """The random generators among a loader's objects. Their paths are keys in checkpoints."""

    def __init__(self, parts: Mapping[str, Any]) -> None:
        self.by_path = {
            f"{path} {type(part).__name__}": part for path, part in parts.items() if _is_rng(part)
        }

    def state_dict(self) -> dict[str, Any]:
        return {path: _rng_state(generator) for path, generator in self.by_path.items()}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        for path in state.keys() & self.by_path.keys():
            _set_rng_state(self.by_path[path], state[path])


def find_samplers(parts: Mapping[str, Any]) -> dict[str, Any]:
    return {
        path: part
        for path, part in parts.items()
        if "sampler" in f"{path.rpartition('.')[2]} {type(part).__name__}".lower()
    }


class SamplerCounters:
    """The counters and lists of indices that samplers change as they go, such as by a shuffle.

    What has never changed is a setting, and is left to the script.
    """

    def __init__(self, parts: Mapping[str, Any]) -> None:
        self._samplers = find_samplers(parts)
        self._first = self._snapshot()
        self._changed: set[str] = set()

    def _snapshot(self) -> dict[str, Any]:
        return {
            f"{path}.{name}": packed
            for path, sampler in self._samplers.items()
            for name, value in getattr(sampler, "__dict__", {}).items()
            if (packed := _packed(value)) is not None
        }

    def state_dict(self) -> dict[str, Any]:
        now = self._snapshot()
        for key, packed in now.items():
            first = self._first.get(key, [None])
            if len(first) != len(packed) or not all(map(np.array_equal, first, packed)):
                self._changed.add(key)
        return {key: packed for key, packed in now.items() if key in self._changed}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._changed.update(state)
        for key in self._changed:
            path, _, name = key.rpartition(".")
            if path in self._samplers and (packed := state.get(key, self._first.get(key))):
                vars(self._samplers[path])[name] = _unpacked(*packed)


def _packed(value: Any) -> list[Any] | None:
    """Give a whole number, or an array, a list or a list of lists of them, a form to be saved."""
    if isinstance(value, np.ndarray):
        return ["array", value.copy()] if value.dtype.kind in "iu" else None
    if type(value) is not list:
        return ["number", value] if type(value) is int else None
    is_nested = bool(value) and all(type(item) is list for item in value)
    flat = list(chain.from_iterable(value)) if is_nested else value
    if not all(issubclass(kind, (int, np.integer)) for kind in set(map(type, flat))):
        return None
    lengths = [np.array([len(item) for item in value])] if is_nested else []
    return ["list", np.array(flat, np.int64), *lengths]


def _unpacked(kind: str, values: Any, lengths: Any = None) -> Any:
    if kind != "list":
        return values if kind == "number" else values.copy()
    if lengths is None:
        return values.tolist()
    return [part.tolist() for part in np.split(values, np.cumsum(lengths)[:-1])]
