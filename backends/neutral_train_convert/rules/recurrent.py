"""Gluon's fused RNN, LSTM and GRU layers, and the operators on their sequences."""

from torch import nn

from neutral_train_convert.operator import Operator, Result, Unsupported, rule
from neutral_train_convert.program import Value
from neutral_train_convert.rules.common import plus, stored_shape

_KINDS = {"lstm": nn.LSTM, "gru": nn.GRU, "rnn_relu": nn.RNN, "rnn_tanh": nn.RNN}


def _weights(op: Operator, depth: int, directions: int) -> dict[str, Value]:
    """Gluon flattens each weight, and joins them all into one vector."""
    kind, parts = op.inputs[1]._made_by
    names = [
        f"{role}_{source}h_l{level}{'_reverse' * direction}"
        for role in ("weight", "bias")
        for level in range(depth)
        for direction in range(directions)
        for source in "ih"
    ]
    if kind != "_rnn_param_concat" or len(parts) != len(names):
        raise Unsupported("with its weights in one vector, not as Gluon's layers hold them")
    return {name: part._made_by[1][0] for name, part in zip(names, parts, strict=True)}


@rule("RNN")
def recurrent(op: Operator) -> Result:
    for name in ("projection_size", "lstm_state_clip_min", "lstm_state_clip_max"):
        op.choice(name, (), None)
    op.ignore("lstm_state_clip_nan", "state_outputs")
    if op.flag("use_sequence_length"):
        raise op.refusal("use_sequence_length")
    mode, depth, is_two_way = (
        op.choice("mode", _KINDS),
        op.integer("num_layers"),
        op.flag("bidirectional"),
    )
    if not 0 < depth <= 1000:
        raise op.refusal("num_layers")
    weights, dropout = _weights(op, depth, 1 + is_two_way), op.number("p", 0.0)
    options = {"num_layers": depth, "dropout": dropout * (depth > 1), "bidirectional": is_two_way}
    options |= {"nonlinearity": "relu"} if mode == "rnn_relu" else {}
    sizes = {
        "input_size": stored_shape(weights["weight_ih_l0"])[1],
        "hidden_size": op.integer("state_size"),
    }
    layer = op.layer(_KINDS[mode], **sizes, **options, weights=weights)
    states = op.inputs[2:]
    given = f", ({', '.join(map(str, states))})"
    if all(state._made_by[0] == "_zeros" for state in states):
        given = ""
    output, state = op.results(f"{layer}({op.x}{given})", 2, 3)
    return [output, *(op.results(str(state), 2, 3) if mode == "lstm" else [state])]


@rule("SequenceReverse", "SequenceLast", "SequenceMask")
def of_whole_sequences(op: Operator) -> Result:
    op.ignore("value")
    if op.flag("use_sequence_length"):
        raise op.refusal("use_sequence_length")
    axis = op.integer("axis", 0)
    if op.kind == "SequenceLast":
        return op.result(f"{op.x}.select({axis}, -1)", plus(op.x.rank, -1))
    return op.x if op.kind == "SequenceMask" else f"{op.x}.flip({axis})"
