"""Mixed precision: convolutions and dense layers compute in a low type."""

from dataclasses import replace
from typing import NamedTuple

from neutral_train_mxnet.host_views import BFLOAT16
from neutral_train_mxnet.substitution import gradients
from neutral_train_mxnet.substitution.call import Call, Value

OPERATORS = ("Convolution", "Deconvolution", "FullyConnected")


class Casts(NamedTuple):
    low_type: str
    emulated: bool  # Round to the low type but compute in float32, for lack of a kernel.


def in_low_precision(casts: Casts, call: Call) -> Value:
    """The output returns to float32, as everything between these operators stays in it."""
    F, low = call.F, BFLOAT16 if casts.low_type == "bfloat16" else casts.low_type
    if not casts.emulated:
        output = call.run(*(F.amp_cast(each, dtype=low) for each in call.inputs))
        return F.amp_cast(output, dtype="float32")

    def rounded(value: Value) -> Value:
        return F.amp_cast(F.amp_cast(value, dtype=low), dtype="float32")

    (data, weight, *bias), is_grouped = call.inputs, call.settings.get("num_group", "1") != "1"
    # Evaluation leaves a grouped weight in a oneDNN layout that `amp_cast` cannot read.
    inputs = [rounded(each) for each in (data, weight * 1 if is_grouped else weight, *bias)]
    call = replace(call, inputs=inputs, dtype=lambda: "float32", is_leaf=lambda _: False)
    rule = gradients.RULES.get(call.operator)
    output = rule(call) if rule else None
    return rounded(call.run(*inputs) if output is None else output)
