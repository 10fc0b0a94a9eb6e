"""The fused products of multi-head attention."""

from neutral_train_convert.helpers import attention
from neutral_train_convert.operator import Operator, Result, rule

_PREFIX = "_contrib_interleaved_matmul"


@rule("_contrib_div_sqrt_dim")
def scaled(op: Operator) -> Result:
    return f"{op.x} / {op.x}.shape[-1] ** 0.5"


@rule(f"{_PREFIX}_selfatt_qk", f"{_PREFIX}_encdec_qk")
def scores(op: Operator) -> Result:
    split, heads = op.helper(attention.split_heads), op.integer("heads")
    if "selfatt" in op.kind:
        queries, keys = op.results(f"{split}({op.x}, {heads}, parts=3)[:2]", 2, 3)
    else:
        queries = op.result(f"{split}({op.x}, {heads})[0]", 3)
        keys = op.result(f"{split}({op.inputs[1]}, {heads}, parts=2)[0]", 3)
    return op.result(f"{queries} @ {keys}.mT / {keys}.shape[-1] ** 0.5", 3)


@rule(f"{_PREFIX}_selfatt_valatt", f"{_PREFIX}_encdec_valatt")
def weighted_values(op: Operator) -> Result:
    split, merge = op.helper(attention.split_heads), op.helper(attention.merge_heads)
    heads, parts = op.integer("heads"), 3 if "selfatt" in op.kind else 2
    values = op.result(f"{split}({op.x}, {heads}, parts={parts})[{parts - 1}]", 3)
    return op.result(f"{merge}({op.inputs[1]} @ {values}, {heads})", 3)
