"""The fused RNN, LSTM and GRU layers, and the operators on padded sequences."""

from torch import nn

from neutral_train_convert.helpers import sequences
from neutral_train_convert.helpers.recurrent import PackedRNN, run_to_lengths
from neutral_train_convert.operator import Operator, Result, rule
from neutral_train_convert.program import Value
from neutral_train_convert.rules.common import plus, stored_shape, tidy

_KINDS = {"lstm": nn.LSTM, "gru": nn.GRU, "rnn_relu": nn.RNN, "rnn_tanh": nn.RNN}


def _separate_weights(
    vector: Value, depth: int, directions: int, projects: bool
) -> dict[str, Value]:
    """Gluon flattens each weight, and joins them all. Return them, if they are all stored."""
    kind, parts = vector._made_by
    names = [
        f"{role}_{link}_l{level}{'_reverse' * direction}"
        for role in ("weight", "bias")
        for level in range(depth)
        for direction in range(directions)
        for link in ("ih", "hh", "hr")[: 2 + (projects and role == "weight")]
    ]
    weights = [part._made_by[1][0] for part in parts if part._made_by[0] == "Reshape"]
    are_gluons = kind == "_rnn_param_concat" and len(weights) == len(parts) == len(names)
    is_plain = are_gluons and all(weight.shape for weight in weights)
    return dict(zip(names, weights, strict=True)) if is_plain else {}


@rule("RNN")
def recurrent(op: Operator) -> Result:
    for name in ("lstm_state_clip_min", "lstm_state_clip_max"):
        op.choice(name, (), None)
    op.ignore("lstm_state_clip_nan", "state_outputs")
    mode, depth = op.choice("mode", _KINDS), op.integer("num_layers")
    size, projection = op.integer("state_size"), op.integer("projection_size", 0)
    is_two_way, has_lengths = op.flag("bidirectional"), op.flag("use_sequence_length")
    if not 0 < depth <= 1000:
        raise op.refusal("num_layers")
    if projection and (mode != "lstm" or projection >= size):
        raise op.refusal("projection_size")
    dropout = op.number("p", 0.0) * (depth > 1)
    options = {"num_layers": depth, "dropout": dropout, "bidirectional": is_two_way}
    options |= {"proj_size": projection} if projection else {}
    x, vector, *states = op.inputs[: -1 if has_lengths else None]
    listed = ", ".join(map(str, states))
    if weights := _separate_weights(vector, depth, 1 + is_two_way, bool(projection)):
        options |= {"nonlinearity": "relu"} if mode == "rnn_relu" else {}
        sizes = {"input_size": stored_shape(weights["weight_ih_l0"])[1], "hidden_size": size}
        layer = op.layer(_KINDS[mode], **sizes, **options, weights=weights)
        starts_at_zero = all(state._made_by[0] == "_zeros" for state in states)
        arguments = str(x) if starts_at_zero else f"{x}, ({listed})"
    else:
        layer = op.layer(PackedRNN, mode, size, **options)
        arguments = f"{x}, ({listed},), {vector}"
    call = f"{layer}({arguments})"
    if has_lengths:
        call = f"{op.helper(run_to_lengths)}({layer}, {op.inputs[-1]}, {arguments})"
    output, state = op.results(call, 2, 3)
    if mode == "lstm":
        return [output, *op.results(str(state), 2, 3)]
    return [output, state if weights else op.result(f"{state}[0]", 3)]


def _lengths(op: Operator) -> Value | None:
    return op.inputs[1] if op.flag("use_sequence_length") else None


def _time_axis(op: Operator) -> int:
    if (axis := int(op.integer("axis", 0))) not in (0, 1):
        raise op.refusal("axis")
    return axis


@rule("SequenceMask")
def mask(op: Operator) -> Result:
    lengths, axis, value = _lengths(op), _time_axis(op), tidy(op.number("value", 0))
    if lengths is None:
        return op.x
    filling = f", value={value}" * (value != 0)
    return f"{op.helper(sequences.sequence_mask)}({op.x}, {lengths}, dim={axis}{filling})"


@rule("SequenceLast")
def last(op: Operator) -> Result:
    lengths, axis, rank = _lengths(op), _time_axis(op), plus(op.x.rank, -1)
    if lengths is None:
        return op.result(f"{op.x}.select({axis}, -1)", rank)
    return op.result(f"{op.helper(sequences.sequence_last)}({op.x}, {lengths}, dim={axis})", rank)


@rule("SequenceReverse")
def reverse(op: Operator) -> Result:
    if _time_axis(op) != 0:  # MXNet refuses it too.
        raise op.refusal("axis")
    if (lengths := _lengths(op)) is None:
        return f"{op.x}.flip(0)"
    return f"{op.helper(sequences.sequence_reverse)}({op.x}, {lengths})"
