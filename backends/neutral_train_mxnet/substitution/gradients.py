"""Equivalents of the operators whose backward pass is not the derivative of their forward pass."""

from dataclasses import replace

from mxnet import nd

from neutral_train_mxnet.substitution.call import Call, Rule, Value
from neutral_train_mxnet.substitution.recurrent import layer_by_layer

_SELU_ALPHA = 1.6732632423543772
_SELU_SCALE = 1.0507009873554805


def _leaky_relu(call: Call) -> Value | None:
    F, x = call.F, call.inputs[0]
    kind, slope = call.settings.get("act_type", "leaky"), float(call.settings.get("slope", 0.25))
    if kind == "prelu":
        return None if F is nd else _prelu(call)
    if kind == "selu":  # Its backward pass forgets that the output is scaled.
        return _elu(call, _SELU_ALPHA) * _SELU_SCALE
    if slope < 0 and kind in ("leaky", "elu"):  # Theirs takes the output's sign for the input's.
        return _elu(call, slope) if kind == "elu" else F.where(x > 0, x, x * slope)
    return None


def _elu(call: Call, alpha: float) -> Value:
    F, x = call.F, call.inputs[0]
    return F.where(x > 0, x, F.expm1(F.minimum(x, 0)) * alpha)


def _prelu(call: Call) -> Value:
    """In a graph the input's gradient overwrites the output's, which the slope's still needs.

    So each of the two comes from a call of its own.
    """
    F, (x, slope) = call.F, call.inputs
    for_slope = call.run(F.BlockGrad(x), slope)
    return call.run(x, F.BlockGrad(slope)) + (for_slope - F.BlockGrad(for_slope))


def _pooling(call: Call) -> Value | None:
    """oneDNN's backward pass divides an overhanging window by the whole kernel.

    MXNet avoids oneDNN for such a window only in the forward pass, unless channels are last.
    """
    settings = call.settings
    if not (
        call.on_cpu
        and (settings.get("pool_type"), settings.get("pooling_convention")) == ("avg", "full")
        and (call.flag("count_include_pad", default=True) or any(call.integers("pad")))
        and not call.flag("global_pool")
        and not settings.get("layout", "").endswith("C")
        and max(call.integers("stride"), default=1) > 1
    ):
        return None
    rank = len(call.integers("kernel"))
    channels_last = call.F.transpose(call.inputs[0], axes=(0, *range(2, rank + 2), 1))
    pooled = call.run(channels_last, layout=f"N{'DHW'[-rank:]}C")
    return call.F.transpose(pooled, axes=(0, rank + 1, *range(1, rank + 1)))


def _extremum(call: Call) -> Value | None:
    """Ties share the gradient, where MXNet gives each all of it."""
    if not (call.dtype() or "float").startswith("float"):
        return None
    F, x = call.F, call.inputs[0]
    fixed, extremum = F.BlockGrad(x), call.run(x)
    is_tie = F.broadcast_equal(fixed, call.run(fixed, keepdims=True))
    count = replace(call, operator=call.operator[:-3] + "sum")
    num_ties = F.BlockGrad(count.run(is_tie))
    value = F.BlockGrad(extremum)
    zero = (extremum - value) / num_ties  # NaN where the extremum is infinite.
    return F.where(zero == 0, value + zero, extremum)


def _sequence_last(call: Call) -> Value | None:
    """Without lengths, the backward pass takes its positions from memory that nobody wrote."""
    if call.flag("use_sequence_length"):
        return None
    axis = int(call.settings.get("axis", 0))
    return call.F.squeeze(call.F.slice_axis(call.inputs[0], axis, -1, None), axis=axis)


def _convolution(call: Call) -> Value | None:
    """In one or three dimensions, BatchNorm's backward pass fails on oneDNN's memory layouts.

    So none is let out, in either direction. `swapaxes` copies, and never works in place.
    """
    if not call.on_cpu or len(call.integers("kernel")) == 2:
        return None
    x, *weights = call.inputs
    return call.F.swapaxes(call.run(call.F.swapaxes(x, 0, 0), *weights), 0, 0)


def _deconvolution(call: Call) -> Value | None:
    """oneDNN fails on a weight whose gradient has no memory yet. It has no float64 kernel."""
    if not call.on_cpu or call.is_leaf(1) or call.dtype() not in ("float32", None):
        return _convolution(call)
    widened = (call.F.cast(each, dtype="float64") for each in call.inputs)
    return call.F.cast(call.run(*widened), dtype="float32")


def _softmax_activation(call: Call) -> Value | None:
    """Its forward pass normalises the last axis, and its backward pass the second."""
    if call.settings.get("mode") == "channel":
        return None
    return call.F.softmax(call.inputs[0], axis=-1)


def _moments(call: Call) -> list[Value]:
    """In a graph, its backward pass gives values that change from run to run."""
    F, x, axes = call.F, call.inputs[0], call.integers("axes")
    deviation = F.broadcast_sub(x, F.mean(x, axis=axes, keepdims=True))
    keepdims = call.flag("keepdims")
    return [F.mean(each, axis=axes, keepdims=keepdims) for each in (x, F.square(deviation))]


def _dropout(call: Call) -> Value | None:
    """cuDNN's masks are seeded from C's `rand()`, so a resumed run could not repeat them."""
    return None if call.flag("cudnn_off") else call.run(*call.inputs, cudnn_off=True)


RULES: dict[str, Rule] = {
    "Convolution": _convolution,
    "Deconvolution": _deconvolution,
    "Dropout": _dropout,
    "LeakyReLU": _leaky_relu,
    "Pooling": _pooling,
    "RNN": layer_by_layer,
    "SequenceLast": _sequence_last,
    "SoftmaxActivation": _softmax_activation,
    "_np_max": _extremum,
    "_np_min": _extremum,
    "max": _extremum,
    "min": _extremum,
    "moments": _moments,
}
