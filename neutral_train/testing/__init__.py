"""Tools for tests. Importing this package loads no framework, and not pytest."""

from neutral_train.testing._assertions import assert_same
from neutral_train.testing._conformance import BackendConformance

__all__ = ["BackendConformance", "assert_same"]
