"""Callbacks around an import that has not happened yet.

One finder serves them all. It is on `sys.meta_path` only while it has work to do.
"""

import importlib
import importlib.util
import os
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

Surround = Callable[[ModuleType], AbstractContextManager[None]]

# By module, the call without which it does not import. Each such call uses `around_import`.
repairs: dict[str, Callable[[], None]] = {}

_surrounds: dict[str, Surround] = {}
_waiting: dict[str, Callable[[ModuleType], None]] = {}


def around_import(name: str, surround: Surround) -> None:
    """Execute a module, whenever it is imported, inside a context manager.

    Args:
        name: The module's full name.
        surround: Takes the module, still empty, and returns the context manager.
    """
    _surrounds[name] = surround
    _finder.update()


def when_imported(name: str, callback: Callable[[ModuleType], None]) -> None:
    """Call back now if a module is loaded, else as soon as it is.

    Args:
        name: The module's full name.
        callback: Takes the module. It replaces an earlier callback that is still waiting.
    """
    if sys.modules.get(name) is not None:
        callback(sys.modules[name])
    else:
        _waiting[name] = callback
        _finder.update()


@contextmanager
def repairing_on_import() -> Iterator[None]:
    """Inside, importing a module that is listed in `repairs` makes its repair first."""
    before, _finder.repairs = _finder.repairs, True
    _finder.update()
    try:
        yield
    finally:
        _finder.repairs = before
        _finder.update()


class _Finder(MetaPathFinder):
    def __init__(self) -> None:
        self.repairs = False
        self._searching: set[str] = set()

    def update(self) -> None:
        # A module that needs a repair is not watched for: that repair will install the finder.
        has_work = self.repairs or _surrounds or _waiting.keys() - repairs.keys()
        if has_work and self not in sys.meta_path:
            sys.meta_path.insert(0, self)
        elif not has_work and self in sys.meta_path:
            sys.meta_path.remove(self)

    def find_spec(
        self, fullname: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        is_watched = fullname in _surrounds or fullname in _waiting or fullname in repairs
        if not is_watched or fullname in self._searching:
            return None
        self._searching.add(fullname)  # The search below comes through this finder again.
        try:
            spec = importlib.util.find_spec(fullname)
        finally:
            self._searching.remove(fullname)
        if spec is not None and spec.loader is not None:
            spec.loader = _HookedLoader(spec.loader)
        return spec


class _HookedLoader(Loader):
    def __init__(self, loader: Loader) -> None:
        self._loader = loader

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def exec_module(self, module: ModuleType) -> None:
        name, module.__loader__ = module.__name__, self._loader
        if module.__spec__ is not None:
            module.__spec__.loader = self._loader
        if name in repairs:  # Not in `find_spec`, which also answers "is it installed?".
            repairs[name]()
        with _surrounds[name](module) if name in _surrounds else nullcontext():
            self._loader.exec_module(module)
        if callback := _waiting.pop(name, None):
            _finder.update()
            callback(module)


_finder = _Finder()


def import_without(name: str, unwanted: str) -> None:
    """Import `name` as if `unwanted` were not installed, unless that one is loaded already.

    Environment variables that the import adds are removed again.
    """
    variables, hides = set(os.environ), unwanted not in sys.modules
    if hides:
        sys.modules[unwanted] = None  # type: ignore[assignment]
    try:
        importlib.import_module(name)
    finally:
        if hides:
            del sys.modules[unwanted]
        for variable in os.environ.keys() - variables:
            del os.environ[variable]
