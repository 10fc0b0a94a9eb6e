"""What a function's code says: the names that it reads and sets, and a digest of its meaning."""

import dis
import functools
import hashlib
import inspect
import itertools
import os
import site
import sysconfig
from collections.abc import Iterator
from contextlib import suppress
from types import CodeType, FunctionType
from typing import Any, NamedTuple

_OWN_PACKAGES = ("neutral_train.", "neutral_train_")
_WITHOUT_MEANING = ("NOP", "EXTENDED_ARG", "RESUME", "CACHE")
_SHOWING = {"print", "info", "debug", "warning", "set_description", "set_postfix"}
_MOVING = {"to", "cuda", "type_as", "as_in_context"}


class Code(NamedTuple):
    names: frozenset[str]  # Of attributes and globals, and the strings that may be keys.
    stored: frozenset[str]  # What it changes is state, and no setting.
    digest: str


@functools.lru_cache(maxsize=4096)
def read_code(code: CodeType) -> Code:
    """Comments, docstrings, messages, line numbers and local variables' names do not count."""
    names, stored, meaning = set[str](), set[str](), []
    instructions = _without_messages(code)
    for n, instruction in enumerate(instructions):
        operation, value = instruction.opname, instruction.argval
        if instruction.opcode in dis.hasname or operation == "LOAD_DEREF":
            names.add(value)
        if operation in ("STORE_ATTR", "STORE_GLOBAL", "STORE_DEREF"):
            read = _names_in(instructions[_start_of_statement(instructions, n) : n])
            if not (value in read and read & _MOVING):  # As in `self.w = self.w.to(device)`.
                stored.add(value)
        if operation == "STORE_SUBSCR":
            names.add("[]=")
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


def _without_messages(code: CodeType) -> list[dis.Instruction]:
    """Leave out each statement that only shows something, and an `if` that holds nothing else."""
    kept: list[dis.Instruction] = []
    found = list(dis.get_instructions(code))
    for n, instruction in enumerate(found):
        kept.append(instruction)
        if instruction.opname != "POP_TOP":
            continue
        start = _start_of_statement(kept, len(kept) - 1)
        if _names_in(kept[start:]) & _SHOWING:
            del kept[start:]
            # At the end of a function, each branch has its own `return None`.
            rest = itertools.takewhile(lambda each: each.argval is None, found[n + 1 : n + 3])
            ends = [each.offset for each in found[n + 1 : n + 2 + len(list(rest))]]
            if kept and kept[-1].opname.startswith("POP_JUMP") and kept[-1].argval in ends:
                del kept[_start_of_statement(kept, len(kept) - 1) :]
    return kept


def _start_of_statement(instructions: list[dis.Instruction], end: int) -> int:
    """Go back to where the stack was as it is after `end`. Give `end` if a branch is in the way."""
    depth = 0
    for n in range(end, -1, -1):
        each = instructions[n]
        if n < end and each.opcode in dis.hasjrel:
            break
        depth += dis.stack_effect(each.opcode, each.arg)
        if depth >= 0:
            return n
    return end


def _names_in(instructions: list[dis.Instruction]) -> set[str]:
    return {each.argval for each in instructions if each.opcode in dis.hasname}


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
    found |= {n: each for n, each in closure_of(function).items() if n in read_code(code).names}
    with_defaults = code.co_varnames[code.co_argcount - len(defaults) : code.co_argcount]
    found |= dict(zip(with_defaults, defaults, strict=False)) | (function.__kwdefaults__ or {})
    found.pop("__class__", None)
    return dict(sorted(found.items()))
