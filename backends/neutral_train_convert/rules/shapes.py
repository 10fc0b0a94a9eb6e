"""Operators that rearrange, join, split or repeat."""

from collections.abc import Sequence

from neutral_train_convert.operator import Operator, Result, Unsupported, rule
from neutral_train_convert.program import Value
from neutral_train_convert.rules.common import at_least_1d, plus


def _lengths(x: Value, codes: Sequence[int], backwards: bool) -> list[str]:
    """Spell out Reshape's codes, which take the input's axes in turn.

    0 copies an axis, -1 is what is left, -2 copies all the rest, -3 merges two axes, and -4 splits
    one into the next two codes.
    """
    remaining, axis, lengths = list(codes)[:: -1 if backwards else 1], 0, []

    def length(number: int) -> str:
        return f"{x}.shape[{-1 - number if backwards else number}]"

    while remaining:
        code = remaining.pop(0)
        if code == -2:
            rest = f":{-axis or ''}" if backwards else f"{axis or ''}:"
            lengths.append(f"*{x}.shape[{rest}]")
        elif code == -3:
            lengths.append(f"{length(axis)} * {length(axis := axis + 1)}")
        elif code == -4:
            pair = remaining.pop(0), remaining.pop(0)
            lengths += [str(n) if n > 0 else f"{length(axis)} // {max(pair)}" for n in pair]
        elif code >= -1:
            lengths.append(str(code) if code else length(axis))
        else:
            raise ValueError(f"no shape holds {code}")
        axis += 1
    return lengths[:: -1 if backwards else 1]


@rule("Reshape")
def reshape(op: Operator) -> Result:
    codes, target = op.integers("shape", ()), op.integers("target_shape", ())
    keeps_first = op.flag("keep_highest")
    if not codes:  # The old spelling, where 0 is what is left.
        codes = (0,) * keeps_first + tuple(n or -1 for n in target[keeps_first:])
        if not target or op.flag("reverse"):
            raise op.refusal("shape", "target_shape")
    lengths = _lengths(op.x, codes, op.flag("reverse"))
    rank: int | None = len(lengths)
    if -2 in codes:
        taken = len(codes) - 1 + codes.count(-3) - 2 * codes.count(-4)
        is_last = codes[0 if op.flag("reverse") else -1] == -2
        rank = plus(op.x.rank, len(lengths) - 1 - taken) if is_last else None
    return op.result(f"{op.x}.reshape({', '.join(lengths)})", rank)


@rule("reshape_like")
def reshape_like(op: Operator) -> Result:
    x, other = op.inputs
    ends = [
        op.integer(f"{side}_{end}", None) for side in ("lhs", "rhs") for end in ("begin", "end")
    ]
    if ends == [None] * 4:
        return op.result(f"{x}.reshape_as({other})", other.rank)
    parts = [
        f"{x}.shape[:{ends[0] or 0}]",
        f"{other}.shape[{ends[2]}:{ends[3]}]".replace("None", ""),
    ]
    parts += [] if ends[1] is None else [f"{x}.shape[{ends[1]}:]"]
    return op.result(f"{x}.reshape({' + '.join(parts)})", None)


@rule("Flatten")
def flatten(op: Operator) -> Result:
    x = op.x
    return op.result(
        f"{x}.flatten(1)" if (x.rank or 0) > 1 else f"{x}.reshape({x}.shape[0], -1)", 2
    )


@rule("transpose")
def transpose(op: Operator) -> Result:
    axes = op.integers("axes", tuple(range(op.x.rank or 0))[::-1])
    if not axes:
        return f"{op.x}.permute(list(range({op.x}.ndim))[::-1])"
    return op.result(f"{op.x}.permute({', '.join(map(str, axes))})", len(axes))


@rule("SwapAxis")
def swap_axes(op: Operator) -> Result:
    return f"{op.x}.transpose({op.integer('dim1', 0)}, {op.integer('dim2', 0)})"


@rule("expand_dims")
def expand_dims(op: Operator) -> Result:
    return op.result(f"{op.x}.unsqueeze({op.integer('axis')})", plus(op.x.rank, 1))


@rule("squeeze")
def squeeze(op: Operator) -> Result:
    axes = op.integers("axis", ())
    rank = plus(op.x.rank, -len(axes)) if axes else None
    return at_least_1d(op, f"{op.x}.squeeze({axes[0] if len(axes) == 1 else axes or ''})", rank)


def _all(op: Operator) -> tuple[str, int | None]:
    rank = next((value.rank for value in op.inputs if value.rank), None)
    return f"[{', '.join(map(str, op.inputs))}]", rank


@rule("Concat", "_rnn_param_concat")
def concatenate(op: Operator) -> Result:
    listed, rank = _all(op)
    return op.result(f"torch.cat({listed}, dim={op.integer('dim', 1)})", rank)


@rule("stack")
def stack(op: Operator) -> Result:
    listed, rank = _all(op)
    return op.result(f"torch.stack({listed}, dim={op.integer('axis', 0)})", plus(rank, 1))


def _parts(op: Operator, count: int, call: str) -> Result:
    """`call` has {} for the axis."""
    axis, squeezes = op.integer("axis", 1), op.flag("squeeze_axis")
    if not 0 < count <= 10_000:
        raise Unsupported(f"into {count} parts")
    if squeezes and op.x.rank != 1:
        whole = f"{op.x}.unbind({axis})" if count > 1 else f"{op.x}.squeeze({axis})"
        return op.results(whole, count, plus(op.x.rank, -1))
    return op.results(f"{op.x}.{call.format(axis)}", count) if count > 1 else op.x


@rule("SliceChannel")
def split(op: Operator) -> Result:
    count = op.integer("num_outputs")
    return _parts(op, count, f"chunk({count}, dim={{}})")


@rule("_split_v2")
def split_at(op: Operator) -> Result:
    sections, starts = op.integer("sections", 0), op.integers("indices", ())
    if not sections and starts[:1] != (0,):
        raise op.refusal("indices")
    cuts = sections or list(starts[1:])
    return _parts(op, sections or len(starts), f"tensor_split({cuts}, dim={{}})")


@rule("tile")
def tile(op: Operator) -> Result:
    counts = op.integers("reps")
    return op.result(f"{op.x}.tile({counts})", op.x.rank and max(op.x.rank, len(counts)))


@rule("repeat")
def repeat(op: Operator) -> Result:
    count, axis = op.integer("repeats"), op.integer("axis", None)
    if axis is None:
        return op.result(f"{op.x}.repeat_interleave({count})", 1)
    return f"{op.x}.repeat_interleave({count}, dim={axis})"


@rule("reverse")
def reverse(op: Operator) -> Result:
    return f"{op.x}.flip({', '.join(map(str, op.integers('axis')))})"


@rule("broadcast_to")
def broadcast_to(op: Operator) -> Result:
    shape = op.integers("shape")
    return op.result(f"{op.x}.expand({', '.join(str(n or -1) for n in shape)})", len(shape))


@rule("broadcast_axis")
def broadcast_axes(op: Operator) -> Result:
    pairs = zip(op.integers("size"), op.integers("axis"), strict=True)
    return f"{op.x}" + "".join(f".repeat_interleave({size}, dim={axis})" for size, axis in pairs)


@rule("broadcast_like")
def broadcast_like(op: Operator) -> Result:
    (x, other), axes = op.inputs, op.integers("lhs_axes", ())
    pairs = zip(axes, op.integers("rhs_axes", ()), strict=True)
    steps = [f".repeat_interleave({other}.shape[{b}] // {x}.shape[{a}], dim={a})" for a, b in pairs]
    if axes:
        return f"{x}{''.join(steps)}"
    return op.result(f"{x}.expand_as({other})", x.rank or other.rank)
