"""Random draws. They are new at each call, in both modes, and have no gradient."""

from neutral_train_convert.helpers import draws
from neutral_train_convert.operator import Operator, Result, rule
from neutral_train_convert.rules.common import affine, cast, dtype, plus, tidy

# Each distribution's parameters, with their defaults.
_PARAMETERS = {
    "uniform": {"low": 0, "high": 1},
    "normal": {"loc": 0, "scale": 1},
    "gamma": {"alpha": 1, "beta": 1},
    "exponential": {"lam": 1},
    "poisson": {"lam": 1},
    "negative_binomial": {"k": 1, "p": 1},
    "generalized_negative_binomial": {"mu": 1, "alpha": 1},
}
# The first parameter `a` has the shape of the result.
_DRAWS = {
    "uniform": "{a} + ({b} - {a}) * torch.rand_like({a})",
    "normal": "{a} + {b} * torch.randn_like({a})",
    "gamma": "draw_gamma({a}) * {b}",
    "exponential": "torch.empty_like({a}).exponential_() / {a}",
    "poisson": "torch.poisson({a})",
    "negative_binomial": "torch.poisson(draw_gamma({a}) * (1 - {b}) / {b})",
    "generalized_negative_binomial": "draw_overdispersed({a}, {b})",
}


def _draw(op: Operator, distribution: str, a: object, b: object = None) -> str:
    if "draw_" in (template := _DRAWS[distribution]):
        op.helper(draws.draw_gamma)
    if "draw_overdispersed" in template:
        op.helper(draws.draw_overdispersed)
    return template.format(a=a, b=b)


def _shape(op: Operator) -> tuple[int, ...]:
    shape: tuple[int, ...] = op.integers("shape", ())
    if any(length <= 0 for length in shape):
        raise op.refusal("shape")
    return shape


@rule(*(f"_random_{name}{ending}" for name in _PARAMETERS for ending in ("", "_like")))
def with_numbers(op: Operator) -> Result:
    distribution = op.kind.removeprefix("_random_").removesuffix("_like")
    a, *b = (tidy(op.number(*pair)) for pair in _PARAMETERS[distribution].items())
    if op.kind.endswith("_like"):
        call, rank = f"_like({op.x}{{}})", op.x.rank
    else:
        shape = _shape(op) or (1,)
        call, rank = f"({shape}{{}}, dtype=torch.{dtype(op)}, device={op.device})", len(shape)
    if distribution == "uniform":
        return op.result(affine(f"torch.rand{call.format('')}", tidy(b[0] - a), a), rank, False)
    if distribution == "normal":
        return op.result(affine(f"torch.randn{call.format('')}", b[0], a), rank, False)
    first = op.result(f"torch.full{call.format(f', {a}')}", rank, False)
    return op.result(_draw(op, distribution, first, *b), rank, False)


@rule(*(f"_sample_{name}" for name in _PARAMETERS))
def with_arrays(op: Operator) -> Result:
    """Each entry of the parameters gives `shape` values."""
    shape, name = _shape(op), dtype(op, None)
    rank, parameters = plus(op.x.rank, len(shape)), []
    for each in op.inputs:
        source = f"{each}.detach()"
        if name or each.is_integer:
            source = cast(source, name or "float32")
        if shape:
            source += f"[..., {', '.join(['None'] * len(shape))}].expand({each}.shape + {shape})"
        parameters.append(op.result(source, rank, False))
    return op.result(_draw(op, op.kind.removeprefix("_sample_"), *parameters), rank, False)


@rule("_sample_multinomial")
def classes(op: Operator) -> Result:
    """With `get_prob`, it gives the logarithm of each drawn class's probability too."""
    x, shape, name = op.x, _shape(op), dtype(op, "int32")
    rank = plus(x.rank, len(shape) - 1)
    rank = rank if rank is None else max(rank, 1)
    drawn = op.result(f"{op.helper(draws.draw_classes)}({x}, {shape})", rank, True)
    results = [op.result(cast(drawn, name), rank, "int" in name)]
    if op.flag("get_prob"):
        chosen = f"{x}.gather(-1, {drawn}.view(*{x}.shape[:-1], -1))"
        results.append(op.result(f"{chosen}.log().view_as({drawn})", rank, False))
    return results


@rule("_random_randint")
def whole_numbers(op: Operator) -> Result:
    shape, limits = _shape(op) or (1,), f"{op.integer('low')}, {op.integer('high')}"
    options = f"dtype=torch.{dtype(op, 'int32')}, device={op.device}"
    return op.result(f"torch.randint({limits}, {shape}, {options})", len(shape), True)
