"""Argument checks, so that every bad value is reported in the same words."""

import difflib
import math
import numbers
from collections.abc import Collection, Iterable

from neutral_train.errors import UsageError


class BadArgument(UsageError):
    """A `message` with its `argument`'s name, so that a config reader can point at the line."""

    def __init__(self, message: str, argument: str = "") -> None:
        super().__init__(message)
        self.argument = argument


def suggestion(word: object, known: Iterable[str]) -> str:
    """Return " Did you mean 'x'?" where a known word is close, else an empty string."""
    by_lower_case = {name.lower(): name for name in known}
    close = difflib.get_close_matches(str(word).lower(), by_lower_case, n=1, cutoff=0.7)
    return f" Did you mean {by_lower_case[close[0]]!r}?" if close else ""


def listing(names: Collection[str], most: int = 5) -> str:
    """Join the first `most` of `names` for a message, and count the rest."""
    shown = ", ".join(list(names)[:most])
    return shown if len(names) <= most else f"{shown} and {len(names) - most} more"


def type_name(value: object) -> str:
    """Name the class of `value` for a message."""
    kind = type(value)
    module = "" if kind.__module__ in ("builtins", "__main__") else f"{kind.__module__}."
    return module + kind.__qualname__


def non_finite(names: Iterable[str], values: Iterable[float]) -> list[str]:
    """Return the names whose value is NaN or infinite."""
    return [name for name, value in zip(names, values, strict=False) if not math.isfinite(value)]


def check_int(name: str, value: object, minimum: int = 0) -> int:
    whole = isinstance(value, numbers.Real) and float(value).is_integer()
    if isinstance(value, bool) or not whole or int(value) < minimum:  # type: ignore[call-overload]
        message = f"{name} must be a whole number of at least {minimum}, not {value!r}."
        raise BadArgument(message, name)
    return int(value)  # type: ignore[call-overload,no-any-return]


def check_number(
    name: str, value: object, minimum: float = 0.0, *, below: float = math.inf
) -> float:
    if isinstance(value, numbers.Real) and not isinstance(value, bool):
        number = float(value)
        if minimum <= number < below:
            return number
    bounds = f"of at least {minimum:g}" + (f" and below {below:g}" if below < math.inf else "")
    hint = " Write decimals with a point, and without quotes." if isinstance(value, str) else ""
    raise BadArgument(f"{name} must be a number {bounds}, not {value!r}.{hint}", name)


def check_bool(name: str, value: object) -> bool:
    if value not in (True, False):
        raise BadArgument(f"{name} must be true or false, not {value!r}.", name)
    return bool(value)


def check_choice(name: str, value: object, choices: Collection[str]) -> str:
    if isinstance(value, str) and value in choices:
        return value
    options = ", ".join(map(repr, choices))
    message = f"{name} must be one of {options}, not {value!r}.{suggestion(value, choices)}"
    raise BadArgument(message, name)
