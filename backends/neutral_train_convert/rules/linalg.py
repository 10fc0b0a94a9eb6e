"""Linear algebra on batches of matrices."""

from neutral_train_convert.operator import Operator, Result, rule
from neutral_train_convert.program import Value
from neutral_train_convert.rules.common import at_least_1d, plus, tidy


def _times(op: Operator, name: str, expression: str) -> str:
    factor = tidy(op.number(name, 1))
    return expression if factor == 1 else f"{factor} * ({expression})"


def _triangle(op: Operator) -> tuple[str, bool]:
    """Return the first input as the operator takes it, and whether that is an upper triangle."""
    is_lower, transposes = op.flag("lower", True), op.flag("transpose")
    return f"{op.x}{'.mT' * transposes}", is_lower == transposes


def _of_each_matrix(op: Operator, expression: str) -> Value:
    return at_least_1d(op, expression, plus(op.x.rank, -2))


@rule("batch_dot", "_linalg_gemm2", "_linalg_gemm")
def product(op: Operator) -> Result:
    a, b = (
        f"{x}{'.mT' * op.flag(f'transpose_{n}')}" for x, n in zip(op.inputs, "ab", strict=False)
    )
    if op.integer("axis", -2) != -2:
        raise op.refusal("axis")
    scaled = _times(op, "alpha", f"{a} @ {b}")
    return f"{scaled} + {_times(op, 'beta', str(op.inputs[2]))}" if op.inputs[2:] else scaled


@rule("_linalg_syrk")
def product_with_itself(op: Operator) -> Result:
    x = op.x
    return _times(op, "alpha", f"{x}.mT @ {x}" if op.flag("transpose") else f"{x} @ {x}.mT")


@rule("_linalg_trmm")
def triangular_product(op: Operator) -> Result:
    (a, is_upper), b = _triangle(op), op.inputs[1]
    a += ".triu()" if is_upper else ".tril()"
    return _times(op, "alpha", f"{b} @ {a}" if op.flag("rightside") else f"{a} @ {b}")


@rule("_linalg_trsm")
def triangular_solution(op: Operator) -> Result:
    a, is_upper = _triangle(op)
    options = f"upper={is_upper}{', left=False' * op.flag('rightside')}"
    return _times(op, "alpha", f"torch.linalg.solve_triangular({a}, {op.inputs[1]}, {options})")


@rule("_linalg_potrf")
def cholesky(op: Operator) -> Result:
    return f"torch.linalg.cholesky({op.x})"


@rule("_linalg_inverse")
def inverse(op: Operator) -> Result:
    return f"torch.linalg.inv({op.x})"


@rule("_linalg_det")
def determinant(op: Operator) -> Result:
    return _of_each_matrix(op, f"torch.linalg.det({op.x})")


@rule("_linalg_sumlogdiag")
def sum_of_log_diagonal(op: Operator) -> Result:
    return _of_each_matrix(op, f"{op.x}.diagonal(0, -2, -1).log().sum(-1)")


@rule("_linalg_extractdiag")
def diagonal(op: Operator) -> Result:
    return op.result(f"{op.x}.diagonal({op.integer('offset', 0)}, -2, -1)", plus(op.x.rank, -1))


@rule("_linalg_makediag")
def diagonal_matrix(op: Operator) -> Result:
    return op.result(f"{op.x}.diag_embed({op.integer('offset', 0)})", plus(op.x.rank, 1))
