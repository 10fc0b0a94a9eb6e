"""The state that a loader's samplers, dataset and transforms keep in their attributes."""

import json
import random
from collections import deque
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from itertools import chain, islice
from types import ModuleType
from typing import Any

import numpy as np

from neutral_train.backend import random_state
from neutral_train.backend.patching import remembered
from neutral_train.backend.registry import (
    backend_of,
    backend_of_array,
    get_backend,
    imported_backends,
)
from neutral_train.backend.values import to_numpy

_MAX_OBJECTS = 256
_MAX_ITEMS = 32  # A longer list holds samples, not samplers or transforms.
_SKIPPED_MODULES = (
    "multiprocessing",
    "threading",
    "logging",
    "pathlib",
    "pandas",
    "neutral_train.trainer",
    "neutral_train.data.sampling",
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
    if isinstance(value, (list, tuple, dict)) or is_rng(value):
        return True
    if isinstance(value, (type, ModuleType, Iterator)) or not hasattr(value, "__dict__"):
        return False
    return not type(value).__module__.startswith(_SKIPPED_MODULES) and not backend_of_array(value)


def is_rng(value: object) -> bool:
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


def _seed_rng(generator: Any, seed: int) -> None:
    if isinstance(generator, np.random.Generator):
        _set_rng_state(generator, type(generator.bit_generator)(seed).state)
    else:
        getattr(generator, "manual_seed", generator.seed)(seed)


class LoaderGenerators:
    """The random generators among a loader's objects. Their paths are keys in checkpoints."""

    def __init__(self, parts: Mapping[str, Any]) -> None:
        self.by_path = {
            f"{path} {type(part).__name__}": part for path, part in parts.items() if is_rng(part)
        }

    def state_dict(self) -> dict[str, Any]:
        return {path: _rng_state(generator) for path, generator in self.by_path.items()}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        for path in state.keys() & self.by_path.keys():
            _set_rng_state(self.by_path[path], state[path])


def seed_all(seed: int, own: LoaderGenerators | None = None) -> None:
    """Seed the global generators, and perhaps a loader's `own`."""
    random_state.seed_python_and_numpy(seed)
    for backend in imported_backends():
        backend.arrays.seed_host(seed)
    for generator in own.by_path.values() if own else ():
        _seed_rng(generator, seed)


def find_samplers(parts: Mapping[str, Any]) -> dict[str, Any]:
    return {
        path: part
        for path, part in parts.items()
        if "sampler" in f"{path.rpartition('.')[2]} {type(part).__name__}".lower()
    }


class SamplerCounters:
    """The counters, weights and lists of indices that change in samplers, such as by a shuffle.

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
            if not _holds_samples(name, value) and (packed := pack(value)) is not None
        }

    def state_dict(self) -> dict[str, Any]:
        now = self._snapshot()
        for key, packed in now.items():
            first = self._first.get(key, [None])
            if len(first) != len(packed) or not all(map(np.array_equal, first, packed)):
                self._changed.add(key)
        return {key: packed for key, packed in now.items() if key in self._changed}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.state_dict()  # It notes what has changed since the last look, which must go back too.
        self._changed.update(state)
        for key in self._changed:
            path, _, name = key.rpartition(".")
            if path in self._samplers and (packed := state.get(key, self._first.get(key))):
                own = vars(self._samplers[path])
                own[name] = _like(own.get(name), unpack(*packed))


@contextmanager
def preserving_state(
    parts: Mapping[str, Any], counters: SamplerCounters | None = None
) -> Iterator[None]:
    """Undo what reading does. A file that a dataset opens must not be open when workers fork."""
    holders: list[Any] = [LoaderGenerators(parts), counters or SamplerCounters(parts)]
    states = [holder.state_dict() for holder in holders]
    owners = [part for part in parts.values() if isinstance(getattr(part, "__dict__", 0), dict)]
    try:
        with random_state.preserved(imported_backends()), remembered(owners):
            yield
    finally:
        for holder, state in zip(holders, states, strict=True):
            holder.load_state_dict(state)


_ROWS: dict[str, Any] = {"list": list, "tuple": tuple, "ndarray": np.array}


def _holds_samples(name: str, value: Any) -> bool:
    """They would take long to go through."""
    is_flat = type(value) is list and value and type(value[0]) is int
    return name.lstrip("_") in ("dataset", "data_source") and not is_flat


def pack(value: Any) -> list[Any] | None:
    """Give a number, a vector, or a regular nest of indices a form to be saved: a few arrays."""
    if backend := backend_of_array(value):
        return ["native", backend.name, to_numpy(value).copy()] if len(value.shape) == 1 else None
    if isinstance(value, np.ndarray):
        is_state = value.dtype.kind in ("iufb" if value.ndim == 1 else "iu")
        return ["array", value.copy()] if is_state else None
    if isinstance(value, dict):
        has_plain_keys = set(map(type, value)) <= {int, str, float}
        values = pack(list(value.values())) if has_plain_keys else None
        return values and ["dict", json.dumps(list(value)).encode(), *values]
    if type(value) is not list:
        return ["number", value] if type(value) in (int, float) else None
    kinds = set(map(type, value))
    if all(issubclass(kind, (int, np.integer)) for kind in kinds):
        return ["list", np.array(value, np.int64)]
    if kinds == {float}:
        return ["list", np.array(value)]
    kind = kinds.pop().__name__
    if kinds or kind not in _ROWS or (kind == "ndarray" and any(row.ndim != 1 for row in value)):
        return None
    flat = pack(list(chain.from_iterable(value)))
    return flat and ["rows", kind, np.array(list(map(len, value))), *flat]


def unpack(kind: str, values: Any, *rest: Any) -> Any:
    if kind == "native":
        arrays = get_backend(values).arrays
        return arrays.from_numpy(rest[0].copy(), arrays.resolve_device("cpu"))
    if kind == "dict":
        return dict(zip(json.loads(values), unpack(*rest), strict=True))
    if kind == "rows":
        flat = iter(unpack(*rest[1:]))
        return [_ROWS[values](list(islice(flat, length))) for length in rest[0].tolist()]
    if kind != "list":
        return values if kind == "number" else values.copy()
    # With lengths, it is a list of lists in a file of format 1.
    return unpack("rows", "list", *rest, kind, values) if rest else values.tolist()


def _like(present: Any, value: Any) -> Any:
    """A defaultdict stays one."""
    if isinstance(present, dict) and isinstance(value, dict):
        present.clear()
        present.update(value)
        return present
    return value
