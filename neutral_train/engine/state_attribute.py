"""A Trainer's attribute that lives in its `RunState`."""

from collections.abc import Callable
from typing import Any, Generic, TypeVar, overload

from neutral_train.errors import UsageError

T = TypeVar("T")


class StateAttribute(Generic[T]):
    """`write` changes it, or else `fix` says what to do in place of replacing it.

    Subclasses often repeat `self.model = model`, also before the base's `__init__`. They may.
    """

    def __init__(
        self,
        read: Callable[[Any], T],
        write: Callable[[Any, T], None] | None = None,
        fix: str = "Build a new Trainer instead.",
    ) -> None:
        self._read, self._write, self._fix = read, write, fix

    def __set_name__(self, owner: type, name: str) -> None:
        self._name = name

    @overload
    def __get__(self, instance: None, owner: type | None = None) -> "StateAttribute[T]": ...
    @overload
    def __get__(self, instance: object, owner: type | None = None) -> T: ...
    def __get__(self, instance: Any, owner: type | None = None) -> Any:
        if instance is None:
            return self
        if "run_state" not in vars(instance) and self._name in vars(instance):
            return vars(instance)[self._name]
        return self._read(instance.run_state)

    def __set__(self, instance: Any, value: T) -> None:
        if "run_state" not in vars(instance):
            vars(instance)[self._name] = value
        elif self._write is not None:
            self._write(instance.run_state, value)
        elif not _is_same(value, self._read(instance.run_state)):
            raise UsageError(f"A Trainer's {self._name} cannot be replaced. {self._fix}")


def _is_same(new: Any, old: Any) -> bool:
    if isinstance(old, list) and isinstance(new, (list, tuple)):
        return list(map(id, new)) == list(map(id, old))
    return new is old
