"""The fused RNN operator, one layer at a time."""

import os

from mxnet import runtime

from neutral_train_mxnet.substitution.call import Call, Value

_GATES = {"rnn_relu": 1, "rnn_tanh": 1, "gru": 3, "lstm": 4}
_HAS_ONEDNN = runtime.Features().is_enabled("MKLDNN")


def layer_by_layer(call: Call) -> list[Value] | None:
    """Split a stack, where no kernel runs it as a whole and rightly.

    oneDNN's ignores dropout, and cuDNN's cannot be seeded. MXNet's own passes no gradient from
    layer to layer unless the input needs one.
    """
    num_layers, rate = int(call.settings["num_layers"]), float(call.settings.get("p", 0))
    if num_layers == 1 or (rate == 0 and not _uses_mxnets_own_kernel(call)):
        return None
    F, (x, parameters, *rest) = call.F, call.inputs
    num_states = 2 if call.settings["mode"] == "lstm" else 1
    # `split`, unlike a slice, lets MXNet infer the batch size of a state that starts as zeros.
    states = [F.split(state, num_outputs=num_layers, axis=0) for state in rest[:num_states]]
    lengths, last_states = rest[num_states:], []
    for n, own in enumerate(_parameters_by_layer(call, parameters, num_layers)):
        if n and rate:
            x = F.Dropout(x, p=rate, cudnn_off=True)
        first_states = (state[n] for state in states)
        x, *last = call.run(x, own, *first_states, *lengths, num_layers=1, p=0, state_outputs=True)
        last_states.append(last)
    if not call.flag("state_outputs"):
        return [x]
    return [x, *(F.concat(*layers, dim=0) for layers in zip(*last_states, strict=True))]


def _uses_mxnets_own_kernel(call: Call) -> bool:
    has_onednn = _HAS_ONEDNN and os.environ.get("MXNET_USE_MKLDNN_RNN") != "0"
    return call.on_cpu and not (has_onednn and call.dtype() == "float32")


def _parameters_by_layer(call: Call, parameters: Value, num_layers: int) -> list[Value]:
    """The vector holds each layer's weights, then each layer's biases.

    Positions count from its end, because only the first layer's size depends on the input's.
    """
    directions = 2 if call.flag("bidirectional") else 1
    hidden = int(call.settings["state_size"])
    (projected,) = call.integers("projection_size") or (0,)
    rows, outputs = _GATES[call.settings["mode"]] * hidden, projected or hidden
    num_biases = directions * 2 * rows
    num_weights = directions * (rows * (directions + 1) * outputs + projected * hidden)

    def part(begin: int, end: int) -> Value:
        return call.F.slice_axis(parameters, axis=0, begin=begin, end=end or None)

    layers = []
    for n in range(num_layers):
        num_later = num_layers - 1 - n
        end = -num_layers * num_biases - num_later * num_weights
        weights = part(end - num_weights if n else 0, end)
        biases = part(-(num_later + 1) * num_biases, -num_later * num_biases)
        layers.append(call.F.concat(weights, biases, dim=0))
    return layers
