"""NumPy mode's operators that rearrange, join or make arrays. A length of 0 means just that."""

import re

from neutral_train_convert.operator import Operator, Result, Unsupported, rule
from neutral_train_convert.rules import creation, shapes
from neutral_train_convert.rules.common import dtype, plus, short, tidy
from neutral_train_convert.rules.numpy_arithmetic import word

rule("_np_transpose")(shapes.transpose)
rule("_npi_stack")(shapes.stack)
rule("_npi_arange")(creation.arange)


def _listed(op: Operator) -> str:
    return f"[{', '.join(map(str, op.inputs))}]"


@rule("_np_reshape")
def reshape(op: Operator) -> Result:
    op.choice("order", ("C",), None)
    lengths = op.integers("newshape")
    if min(lengths, default=0) < -1:
        raise op.refusal("newshape")
    return op.result(f"{op.x}.reshape({', '.join(map(str, lengths)) or ()})", len(lengths))


@rule("_npx_reshape")
def reshape_by_codes(op: Operator) -> Result:
    """The codes take the input's axes in turn. Indexing a symbol gives them too.

    -1 is what is left, -2 copies an axis, -3 drops one of the length 1, -4 copies all the rest, -5
    merges two axes, and -6 splits one into the next two codes.
    """
    op.choice("order", ("C",), None)
    x, step = op.x, -1 if op.flag("reverse") else 1
    codes, axis, lengths = list(op.integers("newshape"))[::step], 0, []
    has_rest = -4 in codes

    def length(number: int) -> str:
        return f"{x}.shape[{number if step == 1 else -1 - number}]"

    while codes:
        code = codes.pop(0)
        if code == -4:
            lengths.append(f"*{x}.shape[{f'{axis}:' if step == 1 else f':{-axis or None}'}]")
            break
        if code == -5:
            lengths.append(f"{length(axis)} * {length(axis := axis + 1)}")
        elif code == -6:
            pair = codes.pop(0), codes.pop(0)
            lengths += [str(n) if n >= 0 else f"{length(axis)} // {max(pair)}" for n in pair]
        elif code < -6:
            raise op.refusal("newshape")
        elif code != -3:
            lengths.append(length(axis) if code == -2 else str(code))
        axis += 1
    if codes:
        raise op.refusal("newshape")
    rank = plus(x.rank, len(lengths) - 1 - axis) if has_rest else len(lengths)
    listed = ", ".join(lengths[::step])
    return op.result(f"{x}.reshape({listed if rank else f'[{listed}]'})", rank)


@rule("_np_squeeze")
def squeeze(op: Operator) -> Result:
    axes = op.integers("axis", ())
    if not axes:
        return op.result(f"{op.x}.squeeze()", None)
    return op.result(f"{op.x}.squeeze({short(axes)})", plus(op.x.rank, -len(axes)))


@rule("_np_moveaxis")
def move_axes(op: Operator) -> Result:
    return f"{op.x}.movedim({short(op.integers('source'))}, {short(op.integers('destination'))})"


@rule("_npi_flip")
def flip(op: Operator) -> Result:
    return f"{op.x}.flip({op.integers('axis', f'tuple(range({op.x}.ndim))')})"


@rule("_np_roll")
def roll(op: Operator) -> Result:
    shifts, axes = op.integers("shift"), op.integers("axis", ())
    if len(set(axes)) < len(axes):
        raise op.refusal("axis")
    return f"{op.x}.roll({shifts * len(axes) if len(shifts) < len(axes) else shifts}, {axes})"


@rule("_npi_broadcast_to")
def broadcast_to(op: Operator) -> Result:
    """-2 keeps a length."""
    shape = tuple(max(length, -1) for length in op.integers("shape"))
    return op.result(f"{op.x}.expand({shape})", len(shape))


@rule("_npi_concatenate")
def concatenate(op: Operator) -> Result:
    name = "axis" if "axis" in op._node.attributes else "dim"
    if op._node.attributes.get(name) == "None":
        op.ignore(name)
        return op.result(f"torch.cat([{', '.join(f'{x}.flatten()' for x in op.inputs)}])", 1)
    rank = next((value.rank for value in op.inputs if value.rank), None)
    return op.result(f"torch.cat({_listed(op)}, dim={op.integer(name, 1)})", rank)


@rule("_npi_vstack", "_npi_hstack", "_npi_dstack", "_npi_column_stack")
def stack_on_a_side(op: Operator) -> Result:
    least = {"hstack": 1, "dstack": 3}.get(word(op), 2)
    rank = None if op.x.rank is None else max(op.x.rank, least)
    return op.result(f"torch.{word(op)}({_listed(op)})", rank)


@rule("_npi_tril")
def lower_triangle(op: Operator) -> Result:
    return f"{op.x}.tril({op.integer('k', 0)})"


@rule("_np_diagonal", "_np_trace")
def diagonal(op: Operator) -> Result:
    where = op.integer("offset", 0), op.integer("axis1", 0), op.integer("axis2", 1)
    is_summed = word(op) == "trace"
    rank = plus(op.x.rank, -1 - is_summed)
    return op.result(f"{op.x}.diagonal{where}{'.sum(-1)' * is_summed}", rank)


@rule("_npi_pad")
def pad(op: Operator) -> Result:
    op.ignore("pad_width", "reflect_type")
    op.choice("mode", ("constant",), None)
    widths = [int(n) for n in re.findall(r"-?\d+", op._node.attributes.get("pad_width", ""))]
    pairs = list(zip(widths[::2], widths[1::2], strict=True))
    last_first = tuple(width for pair in reversed(pairs) for width in pair)
    value = tidy(op.number("constant_value", 0.0))
    return op.result(f"F.pad({op.x}, {last_first}, value={value})", len(pairs))


@rule("_npi_zeros", "_npi_ones")
def filled(op: Operator) -> Result:
    shape = op.integers("shape")
    if min(shape, default=0) < 0:
        raise Unsupported("with a length left open")
    return creation._made(op, f"torch.{word(op)}({shape}, {{}})", len(shape))


@rule("_npi_full_like")
def filled_like(op: Operator) -> Result:
    filled = f"torch.full_like({op.x}, {tidy(op.number('fill_value'))}"
    if op._node.attributes.get("dtype", "None") == "None":
        op.ignore("dtype")
        return f"{filled})"
    name = dtype(op)
    return op.result(f"{filled}, dtype=torch.{name})", is_integer="float" not in name)


@rule("_npi_eye")
def eye(op: Operator) -> Result:
    rows, offset = op.integer("N"), op.integer("k", 0)
    ones = f"torch.ones({rows}, {op.integer('M', rows)}, {{}})"
    return creation._made(op, f"{ones}.triu({offset}).tril({offset})", 2)


@rule("_npi_uniform", "_npi_normal")
def drawn(op: Operator) -> Result:
    if op.inputs:
        raise Unsupported("with an array as a parameter")
    shape = op.integers("size", ())
    if word(op) == "normal":
        name, shift, scale = "randn", op.number("loc"), op.number("scale")
    else:
        name, shift, scale = "rand", op.number("low"), op.number("high") - op.number("low")
    return creation._made(
        op, f"torch.{name}({shape}, {{}}) * {tidy(scale)} + {tidy(shift)}", len(shape)
    )
