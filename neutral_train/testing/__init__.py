"""Tools for tests. Importing this package loads no framework, and not pytest."""

from neutral_train.testing.assertions import assert_same
from neutral_train.testing.conformance import BackendConformance

__all__ = ["BackendConformance", "assert_same"]
