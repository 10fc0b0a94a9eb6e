"""Runs other operators in place of some of MXNet's, inside our scopes only.

A rule takes one `Call` and computes its outputs from other operators: for a true gradient, or in a
lower precision. The same rule serves an eager call and a node of a graph. The user's blocks and
their traces are never edited, so `export` and a plain loop see MXNet's own operators.
"""

from mxnet import autograd, gluon, nd

from neutral_train_mxnet.substitution import compiled, eager
from neutral_train_mxnet.substitution.casts import Casts
from neutral_train_mxnet.substitution.scope import casting, substituting

__all__ = ["Casts", "casting", "substituting"]

# Wrapped once for the process. None of these does anything new outside a scope.
nd.register._imperative_invoke = eager.with_rules(nd.register._imperative_invoke)
nd.NDArray.backward = eager.refusing_predictions(nd.NDArray.backward)
autograd.backward = eager.refusing_predictions(autograd.backward)
nd.CachedOp = compiled.CachedOp
gluon.HybridBlock._call_cached_op = compiled.with_our_cached_op(gluon.HybridBlock._call_cached_op)
gluon.HybridBlock._infer_attrs = compiled.without_unused_parameters(gluon.HybridBlock._infer_attrs)
