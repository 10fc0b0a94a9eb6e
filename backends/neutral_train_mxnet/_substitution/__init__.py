"""Runs other operators in place of some of MXNet's, inside our scopes only.

A rule takes one `Call` and computes its outputs from other operators: for a true gradient, or in a
lower precision. The same rule serves an eager call and a node of a graph. The user's blocks and
their traces are never edited, so `export` and a plain loop see MXNet's own operators.
"""

from neutral_train_mxnet._substitution.casts import Casts
from neutral_train_mxnet._substitution.dispatch import casting, install, substituting

__all__ = ["Casts", "casting", "substituting"]

install()
