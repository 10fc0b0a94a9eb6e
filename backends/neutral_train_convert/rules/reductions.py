"""Operators that reduce or order an axis."""

from neutral_train_convert.helpers import tensors
from neutral_train_convert.operator import Operator, Result, Unsupported, rule
from neutral_train_convert.program import Value
from neutral_train_convert.rules.common import at_least_1d, cast, dtype, plus

_METHODS = {"sum": "sum", "mean": "mean", "max": "amax", "min": "amin", "nansum": "nansum"}


def _reduce(op: Operator, call: str) -> Value:
    """`call` has {x} for the input, and {over} for the axes and `keepdim`."""
    x, axes, keeps = op.x, op.integers("axis", ()), op.flag("keepdims")
    if op.flag("exclude") and axes:
        if x.rank is None and len(axes) == 1 and not keeps:  # One value a sample, as losses give.
            first = f".movedim({axes[0]}, 0)" * (axes[0] != 0)
            rows = op.result(f"{x}{first}.reshape({x}.shape[{axes[0]}], -1)", 2)
            return op.result(call.format(x=rows, over=1), 1)
        if x.rank is None:
            others = f"{op.helper(tensors.other_axes)}({x}, {axes})"
            return op.result(
                call.format(x=x, over=f"{others}, keepdim={keeps}"), None if keeps else len(axes)
            )
        axes = tuple(n for n in range(x.rank) if n not in {axis % x.rank for axis in axes})
        if not axes:
            return x
    if not axes:
        rank = x.rank if keeps else 0
        return at_least_1d(
            op, call.format(x=x, over=f"list(range({x}.ndim)), keepdim={keeps}"), rank
        )
    arguments = f"{axes[0] if len(axes) == 1 else axes}{', keepdim=True' * keeps}"
    if keeps:
        return op.result(call.format(x=x, over=arguments))
    return at_least_1d(op, call.format(x=x, over=arguments), plus(x.rank, -len(axes)))


@rule(*_METHODS)
def reduction(op: Operator) -> Result:
    if op.x.is_integer and op.kind == "mean":
        raise Unsupported("of integers")
    return _reduce(op, f"{{x}}.{_METHODS[op.kind]}({{over}})")


@rule("prod")
def product(op: Operator) -> Result:
    return _reduce(op, f"{op.helper(tensors.product)}({{x}}, {{over}})")


@rule("norm")
def norm(op: Operator) -> Result:
    return _reduce(op, f"torch.linalg.vector_norm({{x}}, {op.integer('ord', 2)}, {{over}})")


@rule("argmax", "argmin")
def place_of_extreme(op: Operator) -> Result:
    x, axis, keeps = op.x, op.integer("axis"), op.flag("keepdims")
    expression = f"{x}.{op.kind}({axis}{', keepdim=True' * keeps}).to({x}.dtype)"
    return op.result(expression) if keeps else at_least_1d(op, expression, plus(x.rank, -1))


@rule("topk")
def top_k(op: Operator) -> Result:
    returns = op.choice("ret_typ", ("value", "indices", "both"), "indices")
    k, axis, index_type = op.integer("k", 1), _ordered_axis(op), dtype(op)
    options = f"dim={axis}{', largest=False' * op.flag('is_ascend')}"
    values, indices = op.results(
        f"{op.x}.topk({k if k > 0 else f'{op.x}.size({axis})'}, {options})", 2
    )
    indices = op.result(cast(indices, index_type), is_integer="int" in index_type)
    return {"value": [values], "indices": [indices], "both": [values, indices]}[returns]


@rule("sort", "argsort")
def sort(op: Operator) -> Result:
    options = f"dim={_ordered_axis(op)}, descending={not op.flag('is_ascend', True)}, stable=True"
    if op.kind == "sort":
        return f"{op.x}.sort({options}).values"
    index_type = dtype(op)
    return op.result(cast(f"{op.x}.argsort({options})", index_type), is_integer="int" in index_type)


def _ordered_axis(op: Operator) -> int:
    if op._node.attributes.get("axis") == "None":  # Unlike leaving it out, that flattens.
        raise op.refusal("axis")
    return int(op.integer("axis", -1))
