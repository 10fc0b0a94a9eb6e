"""Operators that pick parts of an array."""

from neutral_train_convert.operator import Operator, Result, rule
from neutral_train_convert.program import Value
from neutral_train_convert.rules.common import at_least_1d, cast, dtype, plus


def _range(begin: int | None, end: int | None, step: int | None = None) -> str:
    return f"{begin or ''}:{'' if end is None else end}" + (
        f":{step}" if step not in (None, 1) else ""
    )


@rule("slice")
def slice_all(op: Operator) -> Result:
    begins, ends = op.integers("begin"), op.integers("end")
    steps = op.integers("step", (None,) * len(begins))
    ranges = list(zip(begins, ends, steps, strict=True))
    backwards = [axis for axis, step in enumerate(steps) if step is not None and step < 0]
    for axis in backwards:  # PyTorch has no negative steps: count from the other end.
        begin, end, step = ranges[axis]
        ranges[axis] = (
            None if begin is None else -1 - begin,
            None if end is None else -1 - end,
            -step,
        )
    flipped = f".flip({', '.join(map(str, backwards))})" * bool(backwards)
    return f"{op.x}{flipped}[{', '.join(_range(*each) for each in ranges)}]"


def _indexed(op: Operator, axis: int, part: str) -> str:
    """Apply the index `part` to one axis."""
    if abs(axis) > 32:
        raise op.refusal("axis")
    ranges = [*":" * axis, part] if axis >= 0 else ["...", part, *":" * (-1 - axis)]
    return f"{op.x}[{', '.join(ranges)}]"


@rule("slice_axis")
def slice_axis(op: Operator) -> Result:
    return _indexed(op, op.integer("axis"), _range(op.integer("begin"), op.integer("end", None)))


@rule("slice_like")
def slice_like(op: Operator) -> Result:
    (x, other), axes = op.inputs, op.integers("axes", ())
    if not axes:
        return f"{x}[tuple(map(slice, {other}.shape))]"
    if min(axes) < 0 and (x.rank is None or x.rank != other.rank):
        # MXNet counts a negative axis from the end of the first array, in both.
        return f"{x}" + "".join(f".narrow({n}, 0, {other}.shape[{n} % {x}.ndim])" for n in axes)
    return f"{x}" + "".join(f".narrow({n}, 0, {other}.shape[{n}])" for n in axes)


def _within(op: Operator, indices: Value, axis: int) -> str:
    length = f"{op.x}.shape[{axis}]"
    if op.choice("mode", ("clip", "wrap"), "clip") == "wrap":
        return f"({indices}.long() % {length})"
    return f"{indices}.long().clamp(0, {length} - 1)"


@rule("take")
def take(op: Operator) -> Result:
    (x, indices), axis = op.inputs, op.integer("axis", 0)
    rank = indices.rank and plus(x.rank, indices.rank - 1)
    return op.result(_indexed(op, axis, _within(op, indices, axis)), rank)


@rule("pick")
def pick(op: Operator) -> Result:
    (x, indices), axis = op.inputs, op.integer("axis", -1)
    shaped = f"{_within(op, indices, axis)}.reshape_as({x}.narrow({axis}, 0, 1))"
    if op.flag("keepdims"):
        return f"{x}.gather({axis}, {shaped})"
    return at_least_1d(op, f"{x}.gather({axis}, {shaped}).squeeze({axis})", plus(x.rank, -1))


@rule("gather_nd")
def gather(op: Operator) -> Result:
    return at_least_1d(op, f"{op.x}[{op.inputs[1]}.long().unbind()]", None)


@rule("scatter_nd")
def scatter(op: Operator) -> Result:
    (x, indices), shape = op.inputs, op.integers("shape")
    return op.result(
        f"{x}.new_zeros({shape}).index_put({indices}.long().unbind(), {x})", len(shape)
    )


@rule("one_hot")
def one_hot(op: Operator) -> Result:
    """An index that is out of range gives no hot value."""
    classes, name = f"torch.arange({op.integer('depth')}, device={op.x}.device)", dtype(op)
    values = f"{op.number('on_value', 1.0)}, {op.number('off_value', 0.0)}"
    chosen = f"torch.where({op.x}.long().unsqueeze(-1) == {classes}, {values})"
    return op.result(cast(chosen, name), plus(op.x.rank, 1), "int" in name)
