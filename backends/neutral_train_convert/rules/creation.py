"""Operators that make new arrays."""

from neutral_train_convert.open_lengths import LIKE_AXIS
from neutral_train_convert.operator import Operator, Result, Unsupported, rule
from neutral_train_convert.program import Value
from neutral_train_convert.rules.common import affine, dtype, tidy


def _made(op: Operator, call: str, rank: int) -> Value:
    """`call` has {} for the type and the device."""
    name = dtype(op)
    options = f"dtype=torch.{name}, device={op.device}"
    return op.result(call.format(options), rank, "int" in name)


@rule("_zeros", "_ones", "_full")
def filled(op: Operator) -> Result:
    shape, word = op.integers("shape"), op.kind[1:]
    value = f", {op.number('value')}" if word == "full" else ""
    if min(shape) > 0:
        return _made(op, f"torch.{word}({shape}{value}, {{}})", len(shape))
    if not op.inputs:
        raise Unsupported("with a length left open, which no later operator tells")
    dtype(op)  # The operator where the two meet needs them in one type.
    lengths = (str(n) if n > 0 else f"{op.x}.shape[{op.integer(LIKE_AXIS)}]" for n in shape)
    return op.result(f"{op.x}.new_{word}([{', '.join(lengths)}]{value})", len(shape))


@rule("_eye")
def eye(op: Operator) -> Result:
    rows, offset = op.integer("N"), op.integer("k", 0)
    columns = op.integer("M", 0) or rows
    if offset:
        return _made(op, f"torch.ones({rows}, {columns}, {{}}).triu({offset}).tril({offset})", 2)
    return _made(op, f"torch.eye({rows}{f', {columns}' * (columns != rows)}, {{}})", 2)


@rule("_contrib_arange_like")
def arange_like(op: Operator) -> Result:
    x, axis, repeat = op.x, op.integer("axis", None), op.integer("repeat", 1)
    count = f"{x}.numel()" if axis is None else f"{x}.shape[{axis}]"
    numbers = f"torch.arange({count}, dtype={x}.dtype, device={x}.device)"
    numbers += f" // {repeat}" * (repeat != 1)
    numbers = affine(numbers, tidy(op.number("step", 1)), tidy(op.number("start", 0)))
    return f"({numbers}).view_as({x})" if axis is None else op.result(numbers, 1)


@rule("_arange")
def arange(op: Operator) -> Result:
    if op.flag("infer_range"):
        raise op.refusal("infer_range")
    start, stop, step = op.number("start"), op.number("stop", None), op.number("step", 1.0)
    limits = [start] if stop is None else [start, stop]
    limits = [*([0.0, start] if stop is None else limits), step] if step != 1 else limits
    count = op.integer("repeat", 1)
    repeated = f".repeat_interleave({count})" * (count != 1)
    return _made(op, f"torch.arange({', '.join(str(tidy(n)) for n in limits)}, {{}}){repeated}", 1)


@rule("zeros_like", "ones_like")
def filled_like(op: Operator) -> Result:
    op.ignore("dtype")  # MXNet stores it, and pays it no heed.
    return f"torch.{op.kind}({op.x})"


@rule("shape_array", "size_array")
def shape_of(op: Operator) -> Result:
    numbers = f"{op.x}.shape" if op.kind == "shape_array" else f"[{op.x}.numel()]"
    return op.result(f"torch.tensor({numbers}, device={op.x}.device)", 1, True)
