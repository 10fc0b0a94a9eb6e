"""What several families of rules need."""

from collections.abc import Mapping
from typing import Any

from neutral_train_convert.operator import Operator, Unsupported
from neutral_train_convert.program import Value

_CHANNELS_FIRST = ("NCW", "NCHW", "NCDHW")
_TYPES = ("float16", "bfloat16", "float32", "float64", "int8", "uint8", "int32", "int64", "bool")


def are_stored(weights: Mapping[str, Value]) -> bool:
    return all(value.shape is not None for value in weights.values())


def stored_shape(value: Value) -> tuple[int, ...]:
    if value.shape is None:
        raise Unsupported("with a weight that is computed, not stored")
    return value.shape


def window(op: Operator) -> tuple[Any, Any, Any]:
    """Return the kernel, the stride and the padding, with an entry for each axis."""
    op.choice("layout", _CHANNELS_FIRST, None)
    kernel = op.integers("kernel")
    stride, pad = op.integers("stride", (1,) * len(kernel)), op.integers("pad", (0,) * len(kernel))
    if op.kind == "Pooling":  # MXNet ignores further entries. GluonCV's DropBlock gives four.
        pad = pad[: len(kernel)]
    if not 1 <= len(kernel) == len(stride) == len(pad) <= 3:
        raise op.refusal("kernel", "stride", "pad")
    return kernel, stride, pad


def short(sides: tuple[int, ...]) -> Any:
    """PyTorch takes one number for equal sides."""
    return sides[0] if len(set(sides)) == 1 else sides


def dtype(op: Operator, default: str | None = "float32") -> Any:
    """The 16-bit types become float32, as their weights do."""
    name = op.choice("dtype", _TYPES, default)
    if name in ("float16", "bfloat16"):
        op.note("What MXNet computed in 16 bits is in float32. `torch.autocast` lowers it again.")
        return "float32"
    return name


def cast(expression: object, name: str) -> str:
    method = {"float32": "float", "float64": "double", "int32": "int", "int64": "long"}.get(name)
    return f"({expression}).{method}()" if method else f"({expression}).to(torch.{name})"


def plus(rank: int | None, change: int) -> int | None:
    return None if rank is None else rank + change


def tidy(number: float) -> float:
    """Write 2.0 as 2."""
    return int(number) if float(number).is_integer() and abs(number) < 1e9 else number


def affine(expression: str, scale: object, shift: object) -> str:
    return expression + f" * {scale}" * (scale != 1) + f" + {shift}" * (shift != 0)


def at_least_1d(op: Operator, expression: str, rank: int | None) -> Value:
    """MXNet has no arrays of rank 0."""
    if rank is not None and rank > 0:
        return op.result(expression, rank)
    return op.result(f"torch.atleast_1d({expression})", None if rank is None else 1)
