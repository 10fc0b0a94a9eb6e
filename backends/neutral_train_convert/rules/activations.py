"""Activations."""

from torch import nn

from neutral_train_convert.helpers import sequences
from neutral_train_convert.operator import Operator, Result, Unsupported, rule
from neutral_train_convert.rules.common import cast, dtype, stored_shape

_FUNCTIONS = {
    "relu": "F.relu",
    "sigmoid": "torch.sigmoid",
    "tanh": "torch.tanh",
    "softrelu": "F.softplus",
    "softsign": "F.softsign",
}


@rule("Activation")
def activation(op: Operator) -> Result:
    return f"{_FUNCTIONS[op.choice('act_type', _FUNCTIONS)]}({op.x})"


@rule("relu", "sigmoid", "tanh", "softsign")
def plain_activation(op: Operator) -> Result:
    return f"{_FUNCTIONS[op.kind]}({op.x})"


@rule("LeakyReLU")
def leaky(op: Operator) -> Result:
    op.ignore("lower_bound", "upper_bound")  # They are rrelu's, which is random.
    kind = op.choice("act_type", ("leaky", "elu", "selu", "gelu", "prelu"), "leaky")
    slope = op.number("slope", 0.25)
    if kind == "prelu":
        if len(shape := stored_shape(op.inputs[1])) != 1:
            raise Unsupported("with a slope that is neither one number nor one for each channel")
        return f"{op.layer(nn.PReLU, shape[0], weights={'weight': op.inputs[1]})}({op.x})"
    if kind in ("selu", "gelu"):
        return f"F.{kind}({op.x})"
    return f"F.{'elu' if kind == 'elu' else 'leaky_relu'}({op.x}, {slope})"


@rule("hard_sigmoid")
def hard_sigmoid(op: Operator) -> Result:
    return f"({op.number('alpha', 0.2)} * {op.x} + {op.number('beta', 0.5)}).clamp(0, 1)"


@rule("softmax", "log_softmax", "softmin")
def softmax(op: Operator) -> Result:
    temperature, axis, name = op.number("temperature", 1), op.integer("axis", -1), dtype(op, None)
    x = cast(op.x, name) if name else str(op.x)
    x += f" / {temperature}" * (temperature != 1)
    if not op.flag("use_length"):
        return f"F.{op.kind}({x}, dim={axis})"
    if op.kind != "softmax":
        raise op.refusal("use_length")
    return f"{op.helper(sequences.masked_softmax)}({x}, {op.inputs[1]}, dim={axis})"


@rule("SoftmaxActivation")
def softmax_activation(op: Operator) -> Result:
    # On more than two axes, "instance" means one thing to MKLDNN and another to MXNet's own kernel.
    if op.choice("mode", ("instance", "channel"), "instance") == "instance" and op.x.rank != 2:
        raise Unsupported("by instance, on an input that is not known to have two axes")
    return f"F.softmax({op.x}, dim=1)"
