"""An attribute that other parts were built around, so that it cannot be swapped."""

from collections.abc import Callable
from typing import Any, Generic, TypeVar, overload

from neutral_train.errors import UsageError

T = TypeVar("T")


class FixedAttribute(Generic[T]):
    """Assigning the same object is allowed: subclasses often repeat `self.model = model`."""

    def __init__(self, read: Callable[[Any], T], fix: str = "Build a new Trainer instead.") -> None:
        self._read, self._fix = read, fix

    def __set_name__(self, owner: type, name: str) -> None:
        self._name = name

    @overload
    def __get__(self, instance: None, owner: type | None = None) -> "FixedAttribute[T]": ...
    @overload
    def __get__(self, instance: object, owner: type | None = None) -> T: ...
    def __get__(self, instance: Any, owner: type | None = None) -> Any:
        if instance is None:
            return self
        try:
            return self._read(instance)
        except AttributeError:  # The base class's __init__ has not run yet.
            if self._name not in vars(instance):
                raise
            return vars(instance)[self._name]

    def __set__(self, instance: Any, value: Any) -> None:
        try:
            current = self._read(instance)
        except AttributeError:
            vars(instance)[self._name] = value
            return
        if value is not current:
            raise UsageError(f"A Trainer's {self._name} cannot be replaced. {self._fix}")
