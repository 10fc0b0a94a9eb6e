"""Loops. The body is converted as a model of its own, and becomes a layer."""

import hashlib
import inspect
import re
from collections.abc import Sequence

import numpy as np

from neutral_train.errors import ConversionError
from neutral_train_convert.export import Export
from neutral_train_convert.graph import parse_graph
from neutral_train_convert.helpers import sequences
from neutral_train_convert.loop_body import BODY
from neutral_train_convert.operator import Operator, Result, Unsupported, rule
from neutral_train_convert.program import Value


@rule("_foreach")
def foreach(op: Operator) -> Result:
    """The inputs are the sequences, the states, and then whatever else the body uses."""
    text, stacked = op._node.attributes.get(BODY, ""), op.integer("num_out_data")
    groups = [op.integers(f"{name}_locs", ()) for name in ("in_data", "in_state", "remain")]
    graph = parse_graph(text, "A loop's body")
    if op.integer("num_outputs") != len(graph.outputs):
        raise op.refusal("num_outputs")
    variables = [node.name for node in graph.nodes if node.is_variable]
    names = [variables[place] for group in groups for place in group]
    items, states = len(groups[0]), len(groups[1])
    given = dict(zip(names, op.inputs, strict=True))
    weights = {name: given[name] for name in names[items + states :] if given[name]._weight}
    others = [name for name in names[items + states :] if name not in weights]
    inputs = {
        **_labelled("item", names[:items]),
        **_labelled("state", names[items : items + states]),
        **_labelled("other", others),
    }
    body = Export("its body", {"both": text}, {}, list(inputs.values()))
    for name, label in inputs.items():
        body.graphs["both"] = body.graphs["both"].replace(f'"{name}"', f'"{label}"')
        if (rank := given[name].rank) is not None:
            body.ranks[label] = rank - (name in names[:items])
    for name, value in weights.items():
        kind = np.int64 if value.is_integer else np.float32
        body.weights[name] = np.broadcast_to(kind(0), value.shape or ())
        body.known_as[name] = [re.sub(r"^[^_]*\d_(?=.+_)", "", str(value._weight))]
    body.structures["both"] = list(range(len(graph.outputs)))
    lists = (op.inputs[:items], op.inputs[items : items + states])
    arguments = [
        _as_layer(op, body, weights),
        *(f"[{', '.join(map(str, each))}]" for each in lists),
        *(str(given[name]) for name in others),
    ]
    call = f"{op.helper(sequences.foreach)}({', '.join(arguments)})"
    count = stacked + states
    return op.results(call + "[0]" * (count == 1), count, None, False)


def _labelled(label: str, names: Sequence[str]) -> dict[str, str]:
    return {name: label + str(n) * (len(names) > 1) for n, name in enumerate(names, 1)}


def _as_layer(op: Operator, body: Export, weights: dict[str, Value]) -> str:
    # They import the rules.
    from neutral_train_convert.building import load_code
    from neutral_train_convert.translate import translate
    from neutral_train_convert.writing.source import CLASS_NAME, write_source

    try:
        program = translate(body)
    except ConversionError as error:
        problems = str(error).splitlines()[1:-1] or [str(error)]
        raise Unsupported(f"with a body where {'; '.join(map(str.strip, problems))}") from error
    source = write_source(program, body)
    code, helpers = source.code, [op.helper(each) for each in program.helpers]
    # Its classes share a file with the model's, and with those of other loops.
    prefix = f"Step{hashlib.sha256(code.encode()).hexdigest()[:4].upper()}"
    classes = [
        name for name in re.findall(r"^class (\w+)", code, re.MULTILINE) if name not in helpers
    ]
    for name in classes:
        code = re.sub(rf"\b{name}(?=\()", prefix + name.removesuffix(CLASS_NAME), code)
    module = load_code(code)
    for name, kind in vars(module).items():
        if name.startswith(prefix) and name != prefix and inspect.isclass(kind):
            op.helper(kind)
    for note in program.notes:
        op.note(note)
    own = {places[0]: weights[name] for name, places in source.places.items()}
    return op.layer(getattr(module, prefix), weights=own, fixed=source.fixed)
