"""Operators that work on each element."""

from collections.abc import Sequence

from neutral_train_convert.operator import Operator, Result, Unsupported, rule
from neutral_train_convert.program import Value
from neutral_train_convert.rules.common import cast, dtype, tidy

_UNARY = {
    **{name: name for name in "abs ceil cos cosh erf exp expm1 floor log log10 log1p log2".split()},  # noqa: SIM905
    **{name: name for name in "reciprocal rsqrt sign sin sinh sqrt square tan trunc".split()},  # noqa: SIM905
    **{f"arc{name}": f"a{name}" for name in ("sin", "cos", "tan", "sinh", "cosh", "tanh")},
    "negative": "neg",
    "fix": "trunc",
    "erfinv": "erfinv",
    "gammaln": "lgamma",
    "degrees": "rad2deg",
    "radians": "deg2rad",
    "BlockGrad": "detach",
}
_COMPARISONS = {
    "equal": "==",
    "not_equal": "!=",
    "greater": ">",
    "greater_equal": ">=",
    "lesser": "<",
    "lesser_equal": "<=",
}
_BINARY = {
    "add": "{a} + {b}",
    "sub": "{a} - {b}",
    "mul": "{a} * {b}",
    "div": "{a} / {b}",
    "mod": "{a} % {b}",
    "power": "torch.pow({a}, {b})",
    "hypot": "torch.hypot({a}, {b})",
    "maximum": "torch.maximum({a}, {b})",
    "minimum": "torch.minimum({a}, {b})",
    # MXNet's truths are 0 and 1 in the type of the operands.
    **{name: f"({{a}} {sign} {{b}}).to({{x}}.dtype)" for name, sign in _COMPARISONS.items()},
    **{
        f"logical_{name}": f"torch.logical_{name}({{a}}, {{b}}).to({{x}}.dtype)"
        for name in ("and", "or", "xor")
    },
}
_OF_ARRAYS = {
    **{f"broadcast_{name}": name for name in _BINARY},
    **{f"{'elemwise' * (name in ('add', 'sub', 'mul', 'div'))}_{name}": name for name in _BINARY},
    **{"_Plus": "add", "_plus": "add", "_Minus": "sub", "_minus": "sub"},  # noqa: PIE800
    **{"_Mul": "mul", "_mul": "mul", "_Div": "div", "_div": "div"},  # noqa: PIE800
    **{"_Power": "power", "_Maximum": "maximum", "_Minimum": "minimum"},  # noqa: PIE800
    "_grad_add": "add",
}
_OF_NUMBERS = {
    **{"_plus_scalar": "add", "_PlusScalar": "add"},  # noqa: PIE800
    **{"_minus_scalar": "sub", "_MinusScalar": "sub"},  # noqa: PIE800
    **{f"_{name}_scalar": name for name in ("mul", "div", "mod", "power", *_COMPARISONS)},
    **{f"_{name.title()}Scalar": name for name in ("mul", "div", "power")},
}
_REVERSED = {
    **{"_rminus_scalar": "sub", "_RMinusScalar": "sub"},  # noqa: PIE800
    **{f"_r{name}_scalar": name for name in ("div", "power")},
    **{f"_R{name.title()}Scalar": name for name in ("div", "power")},
}


@rule(*_UNARY)
def unary(op: Operator) -> Result:
    return f"{op.x}.{_UNARY[op.kind]}()"


@rule("round")
def round_half_away(op: Operator) -> Result:
    """PyTorch's rounds halves to the even neighbour."""
    return f"{op.x}.trunc() + (2 * {op.x}.frac()).trunc()"


@rule("rint")
def round_half_down(op: Operator) -> Result:
    return f"({op.x} - 0.5).ceil()"


@rule("cbrt", "rcbrt")
def cube_root(op: Operator) -> Result:
    return f"{op.x}.sign() * {op.x}.abs() ** ({-1 if op.kind == 'rcbrt' else 1} / 3)"


@rule("gamma")
def gamma(op: Operator) -> Result:
    """It is negative between -1 and 0, -3 and -2, and so on."""
    return f"{op.x}.lgamma().exp() * (1 - 2 * ({op.x}.floor().clamp(max=0) % 2))"


@rule("_contrib_gradientmultiplier")
def scaled_gradient(op: Operator) -> Result:
    return f"{op.x}.detach() + {_scalar(op)} * ({op.x} - {op.x}.detach())"


@rule("logical_not")
def logical_not(op: Operator) -> Result:
    return f"({op.x} == 0).to({op.x}.dtype)"


@rule("_copy", "identity")
def identity(op: Operator) -> Result:
    return op.x


@rule("amp_cast", "amp_multicast")
def automatic_cast(op: Operator) -> Result:
    """They move among float32 and the 16-bit types, which are all float32 here."""
    op.ignore("num_outputs", "cast_narrow")
    if dtype(op) != "float32":
        raise op.refusal("dtype")
    return op.inputs


@rule("Cast")
def cast_to(op: Operator) -> Result:
    name = dtype(op)
    return op.result(cast(op.x, name), is_integer="float" not in name)


def _binary(name: str, a: object, b: object, x: Value) -> str:
    if name == "div" and x.is_integer:
        return f'torch.div({a}, {b}, rounding_mode="trunc")'
    return _BINARY[name].format(a=a, b=b, x=x)


def _widest_rank(values: Sequence[Value]) -> int | None:
    ranks = [value.rank for value in values if value.rank is not None]
    return max(ranks) if len(ranks) == len(values) else None


@rule(*_OF_ARRAYS)
def of_two_arrays(op: Operator) -> Result:
    op.ignore("axis")  # MXNet does, and Gluon's CosineEmbeddingLoss gives one.
    a, b = op.inputs
    rank = _widest_rank(op.inputs) if op.kind.startswith("broadcast") else a.rank or b.rank
    return op.result(_binary(_OF_ARRAYS[op.kind], a, b, a), rank)


def _scalar(op: Operator) -> float:
    op.ignore("is_int")
    number = tidy(op.number("scalar"))
    if op.x.is_integer and not isinstance(number, int):
        raise Unsupported("of integers with a fraction")
    return number


@rule(*_OF_NUMBERS, *_REVERSED)
def of_an_array_and_a_number(op: Operator) -> Result:
    if op.kind in _REVERSED:
        return _binary(_REVERSED[op.kind], _scalar(op), op.x, op.x)
    return _binary(_OF_NUMBERS[op.kind], op.x, _scalar(op), op.x)


@rule("_maximum_scalar", "_minimum_scalar", "_MaximumScalar", "_MinimumScalar")
def limit(op: Operator) -> Result:
    return f"{op.x}.clamp({'min' if 'max' in op.kind.lower() else 'max'}={_scalar(op)})"


@rule("clip")
def clip(op: Operator) -> Result:
    return f"{op.x}.clamp({tidy(op.number('a_min'))}, {tidy(op.number('a_max'))})"


@rule("add_n", "ElementWiseSum")
def add_all(op: Operator) -> Result:
    return " + ".join(map(str, op.inputs))


@rule("where")
def where(op: Operator) -> Result:
    """A condition of rank 1 chooses whole rows."""
    condition, a, b = op.inputs
    chosen = f"{condition}.bool()"
    if condition.rank is None or (condition.rank == 1 and a.rank != 1):
        chosen += f".reshape({condition}.shape + (1,) * ({a}.ndim - {condition}.ndim))"
    return op.result(f"torch.where({chosen}, {a}, {b})", a.rank, a.is_integer)
