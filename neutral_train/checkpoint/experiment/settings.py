"""Describes layers, functions and schedulers as plain data.

An object's settings are the attributes that its code reads and does not set. So a counter, a
timestamp, or a namespace's `epochs` that `forward` never looks at, makes no difference.
"""

import math
import numbers
import re
import sys
import time
from collections import Counter
from collections.abc import Collection, Iterable, Mapping
from contextlib import suppress
from enum import Enum
from functools import partial
from types import BuiltinFunctionType, FunctionType, MethodType, ModuleType
from typing import Any, NamedTuple

import numpy as np

from neutral_train.backend.registry import backend_of, backend_of_array
from neutral_train.backend.values import to_numpy
from neutral_train.checkpoint.experiment.code import (
    closure_of,
    digest_of,
    functions_in,
    is_users,
    is_users_function,
    read_code,
    variables_of,
)
from neutral_train.utils.checksum import checksum

_CODE = f"code under Python {sys.version_info.major}.{sys.version_info.minor}"
FROZEN_VALUES = "frozen values"
_DEEPEST = 6
_MOST_ITEMS = 64
_MOST_VALUES = 2**20
_FORWARD = ("forward", "hybrid_forward")
# Where and how a run is carried out, and what may be a secret, is no part of an experiment.
_NO_SETTING = re.compile(
    r"(^|_)(devices?|ctx|cuda|gpus?|ndev|rank|world_size|distributed|workers|amp|checkpointing"
    r"|verbose|debug|(log|print)_(every|period|interval|freq)|logger|password|secret"
    r"|(run|exp|job)_(name|id))$|^_*(name|training|start_iter)(_|$)|^__",
    re.IGNORECASE,
)
# As a number, such as `drop_path`, these are settings.
_PLACE_OR_SECRET = re.compile(r"(^|_)(dir|path|folder|file|prefix|token|key|url)$", re.IGNORECASE)
_COLLECTING = {"append", "extend", "insert", "add", "update", "[]="}
_STARTED = time.monotonic() - 600  # A script may read the clock before it imports this.


class _ReachableCode(NamedTuple):
    """All the code that a call may run."""

    names: frozenset[str]
    stored: frozenset[str]
    found: dict[str, Any]  # A digest of the user's part, and the variables that it reads.


class Describer:
    def __init__(self, known: Iterable[Any] = ()) -> None:
        """`known` are described elsewhere, such as the model's layers."""
        self._known = {id(each) for each in known}
        self._open: set[int] = set()  # Being described: a value may lead back to itself.
        self._reaches: dict[tuple[type, tuple[str, ...]], _ReachableCode] = {}

    def layers(self, layers: Mapping[str, Any]) -> dict[str, Any]:
        self._known.update(map(id, layers.values()))
        described: dict[str, Any] = {"layers": digest_of(list(layers))}
        for path, layer in layers.items():
            backend, reach = backend_of(layer), self._reach_of(type(layer), _FORWARD)
            attributes = backend.layer_attributes(layer) if backend else {}
            kind = attributes.pop("type", type(layer).__name__)
            described[f"layer {path}".strip()] = {
                "type": kind,
                **self._attributes(attributes, reach.names | {"graph"}, reach.stored, 1),
            }
            if reach.found:
                described[f"class {kind}"] = reach.found
        return described

    def call(self, callee: Any, depth: int = 0) -> Any:
        """Describe what calling `callee` computes."""
        if isinstance(callee, partial):
            given: dict[Any, Any] = {**dict(enumerate(callee.args)), **callee.keywords}
            own = list(filter(is_users_function, functions_in(callee.func)))
            names = self._reach(own, object, depth).names.union(given) if own else None
            return self.call(callee.func, depth) | self._attributes(given, names, (), depth + 1)
        if isinstance(callee, MethodType):
            return self.method(callee.__self__, callee.__name__, depth)
        if not isinstance(callee, (FunctionType, BuiltinFunctionType, type)):
            return self.method(callee, "__call__", depth)
        function = next(functions_in(callee), None)
        if function is None or not is_users_function(function):
            # A library's factory keeps what it was given in the closure.
            free = closure_of(function).items() if function else ()
            given = {name: value for name, value in free if isinstance(value, numbers.Real)}
            name = getattr(callee, "__name__", "function")
            return {"type": name, **self._attributes(given, None, (), depth + 1)}
        return {"type": "function", **self._reach([function], object, depth).found}

    def method(self, owner: Any, name: str, depth: int = 0) -> dict[str, Any]:
        if id(owner) in self._known:
            return {"type": "the model's", **self._reach_of(type(owner), (name,)).found}
        if (backend := backend_of(owner)) is not None and backend.is_model(owner):
            model = backend.model(owner)
            trained = model.parameters()
            constants = {
                n: a for n, a in model.state().items() if n not in trained and "." not in n
            }
            described = self.layers(backend.inspector(model).layers())
            own: dict[str, Any] = described.pop("layer")
            if frozen := [
                a for n, a in model.state().items() if n in trained and not trained[n].is_trainable
            ]:
                own[FROZEN_VALUES] = checksum([to_numpy(frozen[-1])])  # Say, a teacher's.
            return own | described | self._attributes(constants, None, (), depth)
        reach = self._reach_of(type(owner), (name,), depth)
        own = self._attributes(getattr(owner, "__dict__", {}), reach.names, reach.stored, depth + 1)
        return {"type": type(owner).__name__, **reach.found, **own}

    def whole(self, value: Any, without: Collection[str] = ()) -> Any:
        """Describe an object that is all settings, such as a scheduler that has not moved."""
        self._without = without
        return self._value(value, None, 0)

    _without: Collection[str] = ()

    def _reach_of(self, kind: type, entries: tuple[str, ...], depth: int = 0) -> _ReachableCode:
        if (kind, entries) not in self._reaches:
            self._reaches[kind, entries] = _ReachableCode(
                frozenset(), frozenset(), {}
            )  # For recursion.
            self._reaches[kind, entries] = self._reach(_methods(kind, entries), kind, depth)
        return self._reaches[kind, entries]

    def _reach(self, functions: list[FunctionType], kind: type, depth: int) -> _ReachableCode:
        names, stored, digests, variables = set[str](), set[str](), [], {}
        for function in functions:  # The list grows, by what each one calls.
            code = read_code(function.__code__)
            called = _methods(kind, sorted(code.names - names))
            names, stored = names | code.names, stored | code.stored
            if is_users_function(function):
                digests.append(code.digest)
                for name, value in variables_of(function).items():
                    if helpers := list(filter(is_users_function, functions_in(value))):
                        called += helpers
                    elif not (isinstance(value, (list, set)) and code.names & _COLLECTING):
                        variables[name] = value
            functions += [each for each in dict.fromkeys(called) if each not in functions]
        read = frozenset(names | variables.keys())
        found = self._attributes(variables, read, stored, depth + 1, bool(names & _COLLECTING))
        code_part = {_CODE: digest_of(digests)} if digests else {}
        return _ReachableCode(frozenset(names), frozenset(stored), code_part | found)

    def _attributes(
        self,
        attributes: Mapping[Any, Any],
        names: frozenset[str] | None,
        stored: Collection[str],
        depth: int,
        by_key: bool = False,
    ) -> dict[str, Any]:
        """`names=None` takes all. With `by_key`, so does no dict of which the code names no key."""
        described = {}
        for key, value in list(attributes.items()):
            is_read = names is None or key in names
            if is_read and key not in (*stored, *self._without) and _is_setting(str(key), value):
                with suppress(Exception):  # What cannot be read is left out.
                    is_whole = isinstance(value, Mapping) and not by_key
                    inner = None if is_whole and not value.keys() & (names or set()) else names
                    described[str(key)] = self._value(value, inner, depth, stored)
        return described

    def _value(
        self, value: Any, names: frozenset[str] | None, depth: int, stored: Collection[str] = ()
    ) -> Any:
        """Return {} for what says nothing, or is described elsewhere."""
        if value is None or isinstance(value, (bool, np.bool_, Enum)):
            return str(value)
        if isinstance(value, numbers.Real):
            return int(value) if isinstance(value, numbers.Integral) else float(value)
        if isinstance(value, str):
            return value if len(value) <= 40 else digest_of(value)
        if id(value) in self._known or id(value) in self._open or depth > _DEEPEST:
            return {}
        if isinstance(value, np.ndarray) or backend_of_array(value):
            is_constant = not getattr(value, "requires_grad", False)
            is_read = is_constant and math.prod(value.shape) <= _MOST_VALUES
            return checksum([to_numpy(value)]) if is_read else {}
        self._open.add(id(value))
        try:
            return self._composite(value, names, depth + 1, stored)
        finally:
            self._open.discard(id(value))

    def _composite(
        self, value: Any, names: frozenset[str] | None, depth: int, stored: Collection[str]
    ) -> Any:
        if isinstance(value, (Counter, set, frozenset)):
            value = sorted(value)
        if isinstance(value, (list, tuple, range)):
            items = [self._value(item, names, depth, stored) for item in value[:_MOST_ITEMS]]
            return items if len(value) <= _MOST_ITEMS else [*items, f"{len(value)} in all"]
        if isinstance(value, Mapping):
            is_small = names is not None or len(value) <= _MOST_ITEMS
            return self._attributes(value, names, stored, depth) if is_small else {}
        if isinstance(value, (ModuleType, type)):
            module = value if isinstance(value, ModuleType) else sys.modules.get(value.__module__)
            name, file = getattr(module, "__name__", None), getattr(module, "__file__", None)
            if names is None or not (name == "__main__" or is_users(name, file)):
                return {}
            # A class that is applied, as autograd's functions are, runs these two.
            kind = value if isinstance(value, type) and hasattr(value, "backward") else object
            code = self._reach_of(kind, ("forward", "backward"), depth).found
            return code | self._attributes(vars(value), names, stored, depth)
        backend = backend_of(value)
        is_layer = backend is not None and backend.is_model(value)
        if is_layer or isinstance(value, (partial, MethodType, FunctionType, BuiltinFunctionType)):
            return self.method(value, "forward", depth) if is_layer else self.call(value, depth)
        own = getattr(value, "__dict__", {})
        if names is None:
            code = self._reach_of(type(value), ("rate", "get_lr", "__call__"), depth).found
            return {"type": type(value).__name__, **code, **self._attributes(own, None, (), depth)}
        if callable(value):
            return self.call(value, depth)
        used = [each for each in _methods(type(value), sorted(names)) if is_users_function(each)]
        reach = self._reach(used, type(value), depth)  # Of its properties and methods.
        names, stored = names | reach.names, reach.stored.union(stored)
        public = {name: each for name, each in own.items() if not name.startswith("_")}
        return self._attributes(public, names, stored, depth)


def _is_setting(name: str, value: Any) -> bool:
    if _NO_SETTING.search(name):
        return False
    if isinstance(value, float) and value > 1 and value != round(value, 4):  # It may be a time.
        age = time.monotonic() - _STARTED
        return not any(0 <= now - value < age for now in (time.time(), time.perf_counter()))
    return isinstance(value, numbers.Real) or not _PLACE_OR_SECRET.search(name)


def _methods(kind: type, names: Iterable[str]) -> list[FunctionType]:
    """Those of the bases too, which `super()` reaches. The Trainer's own are no part of it."""
    classes = [each for each in kind.__mro__ if each.__module__ != "neutral_train.trainer"]
    members = (vars(each).get(name) for name in names for each in classes)
    return [function for member in members for function in functions_in(member)]
