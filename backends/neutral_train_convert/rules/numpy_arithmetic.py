"""NumPy mode's operators that work on each element.

Unlike the classic ones they broadcast, mix types, and compare to bools, all as PyTorch's do. The
layers of `mx.npx` are the classic operators under other names, and a graph holds the classic name.
"""

from neutral_train_convert.operator import Operator, Result, rule
from neutral_train_convert.program import Value
from neutral_train_convert.rules import arithmetic
from neutral_train_convert.rules.common import tidy

_SAME_NAME = (
    *("arccos", "arccosh", "arcsin", "arcsinh", "arctan", "arctanh", "cos", "cosh", "sin", "sinh"),
    *("tan", "tanh", "exp", "expm1", "log", "log10", "log1p", "log2", "sqrt", "square", "sign"),
    *("ceil", "floor", "trunc", "reciprocal"),
)
_UNARY = {
    **{name: name for name in _SAME_NAME},
    "absolute": "abs",
    "negative": "neg",
    "fix": "trunc",
    "degrees": "rad2deg",
    "radians": "deg2rad",
}
_TESTS = ("isnan", "isinf", "isfinite", "isposinf", "isneginf", "logical_not")
_COMPARISONS = {
    "equal": "==",
    "not_equal": "!=",
    "greater": ">",
    "greater_equal": ">=",
    "less": "<",
    "less_equal": "<=",
}
_SIGNS = {
    "add": "+",
    "subtract": "-",
    "multiply": "*",
    "true_divide": "/",
    "mod": "%",
    "power": "**",
    "bitwise_and": "&",
    "bitwise_or": "|",
    "bitwise_xor": "^",
    **_COMPARISONS,
}
_REVERSED = {f"_npi_r{name}_scalar": name for name in ("subtract", "true_divide", "mod", "power")}

rule("_np_copy", "_copyto")(arithmetic.identity)


def named(*names: str) -> list[str]:
    return [f"_npi_{name}" for name in names]


def word(op: Operator) -> str:
    """The operator's name in NumPy."""
    return op.kind.split("_", 2)[2].removesuffix("_scalar")


def broadcast_rank(op: Operator) -> int | None:
    return arithmetic._widest_rank(op.inputs)


@rule(*named(*_UNARY))
def unary(op: Operator) -> Result:
    return f"{op.x}.{_UNARY[word(op)]}()"


@rule("_npx_relu", "_npx_sigmoid")
def activation(op: Operator) -> Result:
    return f"{'F' if word(op) == 'relu' else 'torch'}.{word(op)}({op.x})"


@rule("_npi_rint")
def round_half_down(op: Operator) -> Result:
    return f"({op.x} - 0.5).ceil()"


@rule("_npi_cbrt")
def cube_root(op: Operator) -> Result:
    return f"{op.x}.sign() * {op.x}.abs() ** (1 / 3)"


@rule("_npi_around")
def round_half_even(op: Operator) -> Result:
    decimals = op.integer("decimals", 0)
    return f"{op.x}.round({f'decimals={decimals}' * bool(decimals)})"


@rule(*named(*_TESTS))
def test(op: Operator) -> Result:
    return op.result(f"{op.x}.{word(op)}()", is_integer=True)


@rule("_npi_bitwise_not")
def invert(op: Operator) -> Result:
    return f"~{op.x}"


@rule("_npi_nan_to_num")
def replace_non_finite(op: Operator) -> Result:
    op.ignore("copy")
    numbers = op.number("nan", 0.0), op.number("posinf", None), op.number("neginf", None)
    return f"{op.x}.nan_to_num{numbers}"


def _binary(op: Operator, name: str, a: Value | float, b: Value | float) -> Value:
    def operand(x: Value | float) -> str:
        if not isinstance(x, Value):
            return f"({x})"
        # PyTorch subtracts no bools.
        return f"(1 * {x})" if x.is_integer and name == "subtract" else str(x)

    are_whole = all(x.is_integer if isinstance(x, Value) else isinstance(x, int) for x in (a, b))
    is_integer = name in _COMPARISONS or (are_whole and name != "true_divide")
    return op.result(f"{operand(a)} {_SIGNS[name]} {operand(b)}", broadcast_rank(op), is_integer)


@rule(*named(*_SIGNS))
def of_two_arrays(op: Operator) -> Result:
    return _binary(op, word(op), *op.inputs)


@rule(*(f"{name}_scalar" for name in named(*_SIGNS)), *_REVERSED)
def of_an_array_and_a_number(op: Operator) -> Result:
    number, is_int = op.number("scalar"), op.flag("is_int", True)
    number = tidy(number) if is_int or not op.x.is_integer else number
    if op.kind == "_npi_rmod_scalar":  # PyTorch has no gradient for a number's remainder.
        return _binary(op, "mod", op.result(f"torch.full_like({op.x}, {number})"), op.x)
    if op.kind in _REVERSED:
        return _binary(op, _REVERSED[op.kind], number, op.x)
    return _binary(op, word(op), op.x, number)


@rule(*named("arctan2", "hypot", "copysign"))
def function_of_two(op: Operator) -> Result:
    return op.result(f"torch.{word(op)}({op.x}, {op.inputs[1]})", broadcast_rank(op))


@rule(*named("where", "where_lscalar", "where_rscalar", "where_scalar2"))
def where(op: Operator) -> Result:
    condition, *arrays = op.inputs
    choices: list[object] = list(arrays)
    if not arrays:
        choices = [op.number("x"), op.number("y")]
    elif len(arrays) == 1:
        choices.insert(op.kind.endswith("rscalar"), tidy(op.number("scalar")))
    chosen = f"torch.where({condition}.bool(), {choices[0]}, {choices[1]})"
    return op.result(chosen, broadcast_rank(op), bool(arrays) and arrays[0].is_integer)
