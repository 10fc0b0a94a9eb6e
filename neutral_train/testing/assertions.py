"""Assertions for ports."""

from typing import Any

from neutral_train.parity import Report, compare


def assert_same(a: Any, b: Any, example: Any = None, **options: Any) -> Report:
    """Fail with the report of `nt.parity.compare`, which takes the same arguments, or return it."""
    __tracebackhide__ = True
    report = compare(a, b, example, **options)
    if not report.ok:
        raise AssertionError(f"The models differ.\n{report}")
    return report
