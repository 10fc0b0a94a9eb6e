"""A Trainer's attribute that lives in its `RunState`."""

from collections.abc import Callable
from typing import Any, Generic, TypeVar, overload

from neutral_train.errors import UsageError

T = TypeVar("T")


class StateAttribute(Generic[T]):
    """`change` is the field to write to, or else `fix` says what to do in place of replacing it.

    Subclasses often repeat `self.model = model`, also before the base's `__init__`. They may.
    """

    def __init__(
        self, read: Callable[[Any], T], change: str = "", fix: str = "Build a new Trainer instead."
    ) -> None:
        self._read, self._change, self._fix = read, change, fix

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
        elif self._change:
            setattr(instance.run_state, self._change, value)
        elif value is not self._read(instance.run_state):
            raise UsageError(f"A Trainer's {self._name} cannot be replaced. {self._fix}")
