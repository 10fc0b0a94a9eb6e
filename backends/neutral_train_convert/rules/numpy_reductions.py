"""NumPy mode's reductions and products. Their results may have no axis."""

import re

from neutral_train_convert.operator import Operator, Result, Unsupported, rule
from neutral_train_convert.program import Value
from neutral_train_convert.rules.common import cast, dtype, plus, short
from neutral_train_convert.rules.numpy_arithmetic import broadcast_rank, word

_METHODS = {"max": "amax", "min": "amin"}


def _typed(op: Operator) -> tuple[str, bool]:
    """Return the input in the type that is asked of the result, and whether that holds integers."""
    if op._node.attributes.get("dtype", "None") == "None":
        op.ignore("dtype")
        return str(op.x), op.x.is_integer
    name = dtype(op)
    return cast(op.x, name), "int" in name


def _reduce(op: Operator, call: str, is_integer: bool) -> Value:
    """`call` has {} for the axes and `keepdim`."""
    axes, keeps = op.integers("axis", None), op.flag("keepdims")
    op.choice("initial", (), None)
    if axes is None and op._node.attributes.get("axis", "None") != "None":
        raise op.refusal("axis")  # () reduces nothing, where PyTorch would reduce all.
    if axes is None and not keeps:
        return op.result(call.format(""), 0, is_integer)
    dim = f"tuple(range({op.x}.ndim))" if axes is None else short(axes)
    rank = op.x.rank if keeps else plus(op.x.rank, -len(axes))
    return op.result(call.format(f"dim={dim}{', keepdim=True' * keeps}"), rank, is_integer)


@rule("_np_sum", "_np_max", "_np_min")
def reduction(op: Operator) -> Result:
    x, is_integer = _typed(op)
    return _reduce(op, f"{x}.{_METHODS.get(word(op), word(op))}({{}})", is_integer)


@rule("_np_all", "_np_any")
def truth(op: Operator) -> Result:
    return _reduce(op, f"{op.x}.bool().{word(op)}({{}})", True)


@rule("_np_prod")
def product(op: Operator) -> Result:
    if len(op.integers("axis", (0, 0) if op.flag("keepdims") else ())) > 1:
        raise Unsupported("over several axes")
    x, is_integer = _typed(op)
    return _reduce(op, f"{x}.prod({{}})", is_integer)


@rule("_npi_mean", "_npi_var", "_npi_std")
def moment(op: Operator) -> Result:
    x, is_integer = _typed(op)
    correction = "" if word(op) == "mean" else f"correction={op.integer('ddof', 0)}, "
    return _reduce(op, f"{x}{'.float()' * is_integer}.{word(op)}({correction}{{}})", False)


@rule("_npi_norm")
def norm(op: Operator) -> Result:
    """`flag` is 0 for a matrix's spectral norm and 2 for its nuclear norm."""
    order = op.number("ord", 2.0)
    if op.integer("flag") in (0, 2):
        raise Unsupported("of singular values")
    return _reduce(op, f"torch.linalg.vector_norm({op.x}, {order}, {{}})", False)


@rule("_npi_argmax", "_npi_argmin")
def place_of_extreme(op: Operator) -> Result:
    axis = op.integer("axis", None)
    if op.flag("keepdims"):
        raise op.refusal("keepdims")
    if axis is None:
        return op.result(f"{op.x}.{word(op)}()", 0, True)
    return op.result(f"{op.x}.{word(op)}({axis})", plus(op.x.rank, -1), True)


@rule("_np_cumsum")
def running_sum(op: Operator) -> Result:
    (x, is_integer), axis = _typed(op), op.integer("axis", None)
    if axis is None:
        return op.result(f"{x}.flatten().cumsum(0)", 1, is_integer)
    return op.result(f"{x}.cumsum({axis})", is_integer=is_integer)


@rule("_npi_diff")
def differences(op: Operator) -> Result:
    return f"{op.x}.diff({op.integer('n', 1)}, {op.integer('axis', -1)})"


@rule("_npi_matmul")
def matrix_product(op: Operator) -> Result:
    a, b = op.inputs
    are_matrices = min(a.rank or 0, b.rank or 0) > 1
    return op.result(f"{a} @ {b}", broadcast_rank(op) if are_matrices else None)


def _tensordot(op: Operator, axes: object, count: int) -> Value:
    a, b = op.inputs
    rank = None if b.rank is None else plus(a.rank, b.rank - 2 * count)
    return op.result(f"torch.tensordot({a}, {b}, {axes})", rank)


@rule("_np_dot")
def dot(op: Operator) -> Result:
    """The last axis of a meets the last but one of b, or its only one."""
    a, b = op.inputs
    if 0 in (a.rank, b.rank):
        return op.result(f"{a} * {b}", broadcast_rank(op))
    if b.rank in (1, 2):
        return op.result(f"{a} @ {b}", plus(a.rank, b.rank - 2))
    return _tensordot(op, f"([-1], [{-2 if b.rank else f'-min({b}.ndim, 2)'}])", 1)


@rule("_npi_tensordot")
def tensordot(op: Operator) -> Result:
    axes = [list(op.integers(f"{name}_axes_summed")) for name in "ab"]
    return _tensordot(op, axes, len(axes[0]))


@rule("_npi_tensordot_int_axes")
def tensordot_of_neighbours(op: Operator) -> Result:
    return _tensordot(op, op.integer("axes"), op.integer("axes"))


@rule("_npi_einsum")
def einsum(op: Operator) -> Result:
    op.ignore("optimize", "subscripts")
    subscripts = op._node.attributes.get("subscripts", "").replace(" ", "")
    if not re.fullmatch(r"[a-zA-Z.,]+(->[a-zA-Z.]*)?", subscripts):  # So it holds no code.
        raise op.refusal("subscripts")
    _, arrow, kept = subscripts.partition("->")
    rank = len(kept) if arrow and "." not in kept else None
    return op.result(f'torch.einsum("{subscripts}", {", ".join(map(str, op.inputs))})', rank)
