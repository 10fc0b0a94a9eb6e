"""Which of the metrics' last values are still to be written."""

from collections.abc import Iterable, Mapping

Points = Mapping[str, tuple[int, float]]  # Each metric's last step, and its value there.


def take_new(
    points: Points, names: Iterable[str], last_steps: dict[str, int]
) -> list[tuple[int, dict[str, float]]]:
    """Return the values of `names` that come after `last_steps`, by step, and move those on.

    >>> take_new({"a": (4, 0.5), "b": (2, 1.0), "c": (1, 3.0)}, "abc", {"a": 3, "c": 1})
    [(2, {'b': 1.0}), (4, {'a': 0.5})]
    """
    by_step: dict[int, dict[str, float]] = {}
    for name in names:
        step, value = points[name]
        if name not in last_steps or step > last_steps[name]:
            last_steps[name] = step
            by_step.setdefault(step, {})[name] = value
    return sorted(by_step.items())
