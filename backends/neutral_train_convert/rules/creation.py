"""Operators that make new arrays."""

from neutral_train_convert.helpers import layers
from neutral_train_convert.operator import Operator, Result, Unsupported, rule
from neutral_train_convert.program import Value
from neutral_train_convert.rules.common import dtype, tidy


def _made(op: Operator, call: str, rank: int) -> Value:
    """`call` has {} for the type and the device."""
    name = dtype(op)
    options = f"dtype=torch.{name}, device={op.device}"
    return op.result(call.format(options), rank, "int" in name)


@rule("_zeros", "_ones", "_full")
def filled(op: Operator) -> Result:
    shape = op.integers("shape")
    if min(shape) <= 0:
        raise Unsupported("with a length left open, as an unrolled cell's first state has")
    value = f"{op.number('value')}, " if op.kind == "_full" else ""
    return _made(op, f"torch.{op.kind[1:]}({shape}, {value}{{}})", len(shape))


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


@rule("_random_uniform", "_random_normal")
def drawn(op: Operator) -> Result:
    op.choice("dtype", ("float32",), None)
    shape, is_normal = op.integers("shape", (1,)), op.kind == "_random_normal"
    if min(shape) <= 0:
        raise op.refusal("shape")
    if is_normal:
        shift, scale = op.number("loc", 0.0), op.number("scale", 1.0)
    else:
        shift = op.number("low", 0.0)
        scale = op.number("high", 1.0) - shift
    draw = f"{op.layer(layers.RandomDraw, shape, normal=is_normal)}({op.device})"
    scaled = draw + f" * {tidy(scale)}" * (scale != 1) + f" + {tidy(shift)}" * (shift != 0)
    return op.result(scaled, len(shape), False)


@rule("zeros_like", "ones_like")
def filled_like(op: Operator) -> Result:
    op.ignore("dtype")  # MXNet stores it, and pays it no heed.
    return f"torch.{op.kind}({op.x})"


@rule("shape_array", "size_array")
def shape_of(op: Operator) -> Result:
    numbers = f"{op.x}.shape" if op.kind == "shape_array" else f"[{op.x}.numel()]"
    return op.result(f"torch.tensor({numbers}, device={op.x}.device)", 1, True)
