"""Callbacks around an import that has not happened yet."""

import importlib
import importlib.util
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

Surround = Callable[[ModuleType], AbstractContextManager[None]]

_waiting: dict[str, Callable[[ModuleType], None]] = {}


def around_import(name: str, surround: Surround) -> None:
    """Execute module `name`, whenever it is imported, inside `surround(module)`."""
    sys.meta_path.insert(0, _Finder(name, surround))


def when_imported(name: str, callback: Callable[[ModuleType], None]) -> None:
    """Call `callback(module)` now if `name` is loaded, else as soon as it is.

    A later call for the same module replaces a callback that is still waiting.
    """

    @contextmanager
    def call_afterwards(module: ModuleType) -> Iterator[None]:
        yield
        _waiting[name](module)

    if sys.modules.get(name) is not None:
        callback(sys.modules[name])
        return
    if name not in _waiting:
        around_import(name, call_afterwards)
    _waiting[name] = callback


class _Finder(MetaPathFinder):
    def __init__(self, name: str, surround: Surround) -> None:
        self._name = name
        self._surround = surround
        self._searching = False

    def find_spec(
        self, fullname: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if fullname != self._name or self._searching:
            return None
        self._searching = True  # The search below comes through this finder again.
        try:
            spec = importlib.util.find_spec(fullname)
        finally:
            self._searching = False
        if spec is not None and spec.loader is not None:
            spec.loader = _SurroundingLoader(spec.loader, self._surround)
        return spec


class _SurroundingLoader(Loader):
    def __init__(self, loader: Loader, surround: Surround) -> None:
        self._loader = loader
        self._surround = surround

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def exec_module(self, module: ModuleType) -> None:
        module.__loader__ = self._loader
        if module.__spec__ is not None:
            module.__spec__.loader = self._loader
        with self._surround(module):
            self._loader.exec_module(module)


def import_without(name: str, unwanted: str) -> None:
    """Import `name` as if `unwanted` were not installed, unless that one is loaded already."""
    if unwanted in sys.modules:
        importlib.import_module(name)
        return
    sys.modules[unwanted] = None  # type: ignore[assignment]
    try:
        importlib.import_module(name)
    finally:
        del sys.modules[unwanted]
