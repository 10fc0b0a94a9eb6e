"""Assertions for ports."""

from typing import Any

from neutral_train.parity import Report, compare


def assert_same(a: Any, b: Any, example: Any = None, **options: Any) -> Report:
    """Assert in a test that two models compute the same.

    Args:
        a: The reference model, or the path of its recording.
        b: The model under test.
        example: The input. A recording holds its own.
        **options: Further arguments of `nt.parity.compare`.

    Returns:
        The report, if it has no divergence.

    Raises:
        AssertionError: The models differ. The message holds the report.

    Example:
        nt.testing.assert_same(nn.Linear(4, 2), nn.Linear(4, 2), np.random.randn(3, 4))
    """
    __tracebackhide__ = True
    report = compare(a, b, example, **options)
    if not report.ok:
        raise AssertionError(f"The models differ.\n{report}")
    return report
