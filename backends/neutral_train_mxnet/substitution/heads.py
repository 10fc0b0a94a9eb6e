"""The Module API's loss heads, whose backward pass ignores the gradient that it is handed.

Each becomes its forward pass alone, and the user's loss decides the gradient. A head's output is
then followed, to refuse the losses that take it for logits or for a loss.
"""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from neutral_train.errors import UsageError
from neutral_train_mxnet.substitution.call import Call, Rule, Value


def _softmax(call: Call) -> Value:
    F, x = call.F, call.inputs[0]
    if call.flag("multi_output") or call.flag("preserve_shape"):
        return F.softmax(x, axis=1 if call.flag("multi_output") else -1)
    return F.reshape_like(F.softmax(F.flatten(x)), x)


def _identity(call: Call) -> Value:
    return call.F.identity(call.inputs[0])


def refuse_penalty(call: Call) -> None:
    raise UsageError(
        f"{call.layer()} ({call.operator}) adds a penalty to the gradient, where it would not be "
        "averaged or scaled with the loss. Take the layer out, and add the penalty to the loss."
    )


_PREDICTIONS: dict[str, Rule] = {
    "SoftmaxOutput": _softmax,
    "LogisticRegressionOutput": lambda call: call.F.sigmoid(call.inputs[0]),
    "LinearRegressionOutput": _identity,
    "MAERegressionOutput": _identity,
    "SVMOutput": _identity,
}
RULES: dict[str, Rule] = {**_PREDICTIONS, "MakeLoss": _identity, "make_loss": _identity}

# By head: the operators or activations that a loss for logits starts with, and a loss that fits.
_FOR_LOGITS = {
    "SoftmaxOutput": (
        ("log_softmax", "softmax_cross_entropy"),
        "lambda p, y: -mx.nd.pick(p, y, axis=1).log().mean()",
    ),
    "LogisticRegressionOutput": (
        ("softrelu", "relu"),
        "gluon.loss.SigmoidBCELoss(from_sigmoid=True)",
    ),
}
_REARRANGING = ("Reshape", "Flatten", "transpose", "SwapAxis", "Cast", "_copy", "slice_axis")
_SUMMING = ("mean", "sum", "elemwise_add", "broadcast_add", "_mul_scalar", "_div_scalar")
FOLLOWED = ("log_softmax", "softmax_cross_entropy", "Activation", "relu", *_REARRANGING, *_SUMMING)


class Prediction(NamedTuple):
    """Marks a head's output."""

    operator: str
    layer: str
    is_summed: bool = False  # It marks a sum or a mean of that output instead.


def prediction_from(call: Call) -> Prediction | None:
    return Prediction(call.operator, call.layer()) if call.operator in _PREDICTIONS else None


def follow(
    operator: str, settings: Mapping[str, object], inputs: Sequence[Prediction | None]
) -> Prediction | None:
    """Return the mark of an operator's output, given those of its inputs."""
    mark = next(filter(None, inputs), None)
    if mark is None or operator in _REARRANGING:
        return mark
    if operator in _SUMMING:
        return mark._replace(is_summed=True)
    for_logits, fitting_loss = _FOR_LOGITS.get(mark.operator, ((), ""))
    if not mark.is_summed and settings.get("act_type", operator) in for_logits:
        raise UsageError(
            f"{mark.layer} ({mark.operator}) gives probabilities, but the loss takes logits and "
            f"would normalise them again. End the net before that layer, or use {fitting_loss}. "
            "A net from neutral_train_mxnet.load_symbol gives logits, but in training only."
        )
    return None


def refuse_as_loss(mark: Prediction) -> None:
    raise UsageError(
        f"The loss is only a sum or mean of what {mark.layer} ({mark.operator}) returns, which "
        "is a prediction. In a Trainer that layer computes no loss of its own: pass a loss_fn "
        "that compares its output with the label."
    )
