"""Notices when something that a trace has read from Python may have changed."""

import dis
import inspect
import numbers
import sys
import sysconfig
from collections.abc import Callable
from functools import partial
from types import CodeType
from typing import Any

import numpy as np
from mxnet import gluon, sym

from neutral_train_mxnet.blocks import Block

_BOOKKEEPING = frozenset(vars(gluon.HybridBlock(prefix=""))) - {"_children"} | {
    "_cached_op_args",
    "_call_cached_op",
    "_graphs_that_draw",
}
_LIBRARIES = ("mxnet", "gluoncv", "gluonnlp", "numpy", "math", "builtins", "neutral_train_mxnet")
_PLAIN = (numbers.Number, str, bytes, type(None), slice, np.dtype, gluon.Parameter, sym.Symbol)
_INSTALLED = tuple(map(sysconfig.get_path, ("stdlib", "purelib", "platlib")))
_DEEPEST = 3  # Objects that are no blocks, one inside the other.
_LONGEST = 1000  # A longer container holds data.


def _is_of_a_library(value: Any) -> bool:
    module = value.__name__ if inspect.ismodule(value) else getattr(value, "__module__", None)
    return str(module).partition(".")[0] in _LIBRARIES


def _is_the_users(space: Any) -> bool:
    """An installed package has no setting that a hook changes, and much that changes by itself."""
    module = space if inspect.ismodule(space) else sys.modules.get(space.__module__)
    path = getattr(module, "__file__", None) or ""
    return not _is_of_a_library(space) and not path.startswith(_INSTALLED)


class Settings:
    """What a block or a function holds: attributes, their containers, closures and globals.

    Attributes:
        blocks: Those that it reaches.
        is_plain: False if it reaches what could keep a record of its calls, such as a list.
    """

    def __init__(self, root: Any) -> None:
        self.blocks: list[Block] = []
        self.is_plain = True
        self._containers: list[Any] = []
        self._readers: list[Callable[[], Any]] = []
        self._seen: dict[int, Any] = {}
        self._names = {"forward", "hybrid_forward", "__call__"}  # All that the code mentions.
        self._namespaces: dict[Any, set[str]] = {}  # The user's classes and modules.
        self._visit(root, 0, False)
        self._visit_namespaces()
        self._copies = [each.copy() for each in self._containers]
        self._values = [read() for read in self._readers]

    def have_changed(self) -> bool:
        try:
            return self._containers != self._copies or self._values != [r() for r in self._readers]
        except Exception:  # An array, which has no truth value, has been replaced.
            return True

    def restore(self) -> None:
        for container, copy in zip(self._containers, self._copies, strict=True):
            container.clear()
            (container.extend if isinstance(container, list) else container.update)(copy)

    def kept_symbols(self) -> list[str]:
        """Name the attributes in which the user's blocks have kept a value of the last trace."""
        return [
            f"{type(block).__name__}.{name}"
            for block in self.blocks
            if not type(block).__module__.startswith(("mxnet.", "neutral_train_mxnet."))
            for name, value in vars(block).items()
            if name not in _BOOKKEEPING and not isinstance(block, gluon.SymbolBlock)
            if any(isinstance(each, sym.Symbol) for each in _items(value) or [value])
        ]

    def _visit(self, value: Any, depth: int, is_in_a_block: bool) -> None:
        if isinstance(value, _PLAIN) or id(value) in self._seen:
            return
        self._seen[id(value)] = value
        if isinstance(value, gluon.Block):
            self.blocks.append(value)
            self._containers += [vars(value), value._forward_hooks, value._forward_pre_hooks]
            own = [each for name, each in vars(value).items() if name not in _BOOKKEEPING]
            for each in own:
                self._visit(each, depth, True)
            self._visit(type(value), depth, True)
        elif (items := _items(value)) is not None:
            if not isinstance(value, tuple):
                self.is_plain &= is_in_a_block
                self._containers += [value] * (len(items) <= _LONGEST)
            for each in items if len(items) <= _LONGEST else ():
                self._visit(each, depth, is_in_a_block)
        elif isinstance(value, partial):
            self._visit((value.func, value.args, *value.keywords.values()), depth, is_in_a_block)
        elif inspect.ismethod(value):
            self._visit((value.__self__, value.__func__), depth, is_in_a_block)
        elif inspect.isroutine(value) or inspect.isclass(value) or inspect.ismodule(value):
            if _is_of_a_library(value):
                return
            if inspect.isfunction(value):
                self._visit_function(value, depth)
                return
            self.is_plain &= inspect.isclass(value) and issubclass(value, gluon.Block)
            for each in getattr(value, "__mro__", [value]):
                if _is_the_users(each):
                    self._namespaces.setdefault(each, set())
        elif isinstance(value, property):
            self._visit(value.fget, depth, is_in_a_block)
        elif isinstance(value, np.ndarray):
            self.is_plain = False
            self._readers += [value.tobytes] * (value.size <= _LONGEST)
        else:
            self.is_plain = False
            if depth < _DEEPEST and isinstance(held := getattr(value, "__dict__", None), dict):
                self._visit(held, depth + 1, False)
                self._visit(type(value), depth + 1, False)

    def _visit_namespaces(self) -> None:
        """Follow what the code mentions of them, which may be more code."""
        while new := [
            (space, name)
            for space, done in self._namespaces.items()
            for name in self._names & vars(space).keys() - done
        ]:
            for space, name in new:
                self._namespaces[space].add(name)
                self._readers.append(partial(vars(space).get, name))
                self._visit(getattr(space, name, None), 0, False)

    def _visit_function(self, function: Any, depth: int) -> None:
        codes, names = [function.__code__], set()
        for code in codes:
            codes += filter(inspect.iscode, code.co_consts)
            names.update(code.co_names)
            self._names.update(code.co_names, (c for c in code.co_consts if isinstance(c, str)))
            self.is_plain &= not _sets_a_variable(code)
        readers = [
            partial(function.__globals__.get, n) for n in names & function.__globals__.keys()
        ]
        readers += [partial(getattr, cell, "cell_contents") for cell in function.__closure__ or ()]
        for read in readers:
            try:
                self._visit(read(), depth, False)
            except ValueError:  # The variable has no value yet.
                self.is_plain = False
            else:
                self._readers.append(read)
        self._visit(function.__defaults__, depth, False)


def _items(value: Any) -> list[Any] | None:
    if isinstance(value, dict):
        return list(value.values())
    return list(value) if isinstance(value, (list, tuple, set)) else None


def _sets_a_variable(code: CodeType) -> bool:
    """One that outlasts the call, through `global` or `nonlocal`."""
    return any(
        each.opname == "STORE_GLOBAL"
        or (each.opname == "STORE_DEREF" and each.argval in code.co_freevars)
        for each in dis.get_instructions(code)
    )
