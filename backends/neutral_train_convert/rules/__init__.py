"""The rules, one family of operators a file."""

from neutral_train_convert.operator import BUILT_IN as BUILT_IN
from neutral_train_convert.rules import (  # noqa: F401
    activations,
    arithmetic,
    attention,
    creation,
    detection,
    draws,
    heads,
    images,
    indexing,
    linalg,
    linear,
    loops,
    losses,
    normalisation,
    numpy_arithmetic,
    numpy_reductions,
    numpy_shapes,
    pooling,
    recurrent,
    reductions,
    resizing,
    shapes,
)
