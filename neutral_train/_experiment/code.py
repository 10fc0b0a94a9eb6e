"""What a function's code says: the names that it reads and sets, and a digest of its meaning."""

import dis
import functools
import hashlib
import inspect
import os
import site
import sysconfig
from collections.abc import Iterator
from contextlib import suppress
from types import CodeType, FunctionType
from typing import Any, NamedTuple

_OWN_PACKAGES = ("neutral_train.", "neutral_train_")
_WITHOUT_MEANING = ("NOP", "EXTENDED_ARG", "RESUME", "CACHE")


class Code(NamedTuple):
    names: frozenset[str]  # Of attributes and globals, and the strings that may be keys.
    stored: frozenset[str]  # What it changes is state, and no setting.
    digest: str


@functools.lru_cache(maxsize=4096)
def read_code(code: CodeType) -> Code:
    """Comments, docstrings, line numbers and the names of local variables do not count."""
    names, stored, meaning = set(code.co_names), set[str](), []
    for instruction in dis.get_instructions(code):
        operation, value = instruction.opname, instruction.argval
        if operation in ("STORE_ATTR", "STORE_GLOBAL", "STORE_DEREF"):
            stored.add(value)
        if isinstance(value, CodeType):
            inner = read_code(value)
            names, stored, value = names | inner.names, stored | inner.stored, inner.digest
        elif instruction.opcode in dis.hasconst:
            names.update([value] if isinstance(value, str) else [])
            value = sorted(map(repr, value)) if isinstance(value, frozenset) else repr(value)
        elif instruction.opcode in (*dis.hasjrel, *dis.hasjabs, *dis.hasfree):
            value = None
        elif instruction.opcode not in dis.hasname:
            value = instruction.arg
        if operation not in _WITHOUT_MEANING:
            meaning.append((operation, value))
    return Code(frozenset(names), frozenset(stored), digest_of(meaning))


def digest_of(value: object) -> str:
    return "#" + hashlib.blake2b(repr(value).encode(errors="replace"), digest_size=8).hexdigest()


@functools.cache
def _library_folders() -> tuple[str, ...]:
    paths = sysconfig.get_paths()
    folders = [paths["stdlib"], paths["purelib"], paths["platlib"], *site.getsitepackages()]
    return ("<frozen", *(os.path.join(folder, "") for folder in folders))


def is_users(module: str | None, file: str | None) -> bool:
    """A library's code is left out, so that upgrading it does not make another experiment."""
    if file is None or str(module).startswith(_OWN_PACKAGES):
        return False
    return not file.startswith(_library_folders()) and "site-packages" not in file


def is_users_function(function: FunctionType) -> bool:
    return is_users(function.__module__, function.__code__.co_filename)


def functions_in(member: Any) -> Iterator[FunctionType]:
    """Yield the plain function behind a method, a property or a decorated function, if any."""
    if isinstance(member, property):
        member = member.fget
    if isinstance(member, (staticmethod, classmethod)):
        member = member.__func__
    if isinstance(member, FunctionType) and isinstance(
        plain := inspect.unwrap(member), FunctionType
    ):
        yield plain


def closure_of(function: FunctionType) -> dict[str, Any]:
    found = {}
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        with suppress(ValueError):  # It has no value yet.
            found[name] = cell.cell_contents
    return found


def variables_of(function: FunctionType) -> dict[str, Any]:
    """Return the defaults, and the variables from outside that the function reads."""
    code, defaults = function.__code__, function.__defaults__ or ()
    found = {
        n: function.__globals__[n] for n in read_code(code).names & function.__globals__.keys()
    }
    found |= closure_of(function)
    with_defaults = code.co_varnames[code.co_argcount - len(defaults) : code.co_argcount]
    found |= dict(zip(with_defaults, defaults, strict=False)) | (function.__kwdefaults__ or {})
    found.pop("__class__", None)
    return dict(sorted(found.items()))
