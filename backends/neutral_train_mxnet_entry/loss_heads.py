"""The Module API's loss heads, which are an output going forward and a loss going back.

Here each becomes plain operators with no label, and a sentence that names its loss.
"""

from typing import NamedTuple

from neutral_train.backend.helpers import IGNORED_LABEL
from neutral_train_mxnet_entry.symbol_json import Entry, Json, append, pruned

_SOFTMAX = ("SoftmaxOutput", "Softmax")
_NAMED_LOSSES = {
    **dict.fromkeys(_SOFTMAX, "cross_entropy"),
    "LogisticRegressionOutput": "bce_with_logits",
    "LinearRegressionOutput": "mse",
    "MAERegressionOutput": "l1",
}
_MAKE_LOSS = ("MakeLoss", "make_loss")
_HEADS = (*_NAMED_LOSSES, "SVMOutput", *_MAKE_LOSS)
_NORMALISING = (*_SOFTMAX, "LogisticRegressionOutput")
# A head's output is still the model's after these.
_REARRANGING = ("Reshape", "Flatten", "transpose", "SwapAxis", "Cast", "_copy", "BlockGrad")


class PlainGraphs(NamedTuple):
    graph: Json  # Not yet pruned. It holds the outputs of both modes.
    train_outputs: list[Entry]
    eval_outputs: list[Entry]
    logits: dict[int, Json]  # The heads of the outputs that are probabilities in evaluation only.
    notes: list[str]

    def for_mode(self, training: bool) -> Json:
        return pruned(self.graph, self.train_outputs if training else self.eval_outputs)


def has_heads(graph: Json) -> bool:
    return any(node["op"] in _HEADS for node in graph["nodes"])


def without_heads(graph: Json) -> PlainGraphs:
    old = graph["nodes"]
    nodes = list(old)
    plain: dict[int, Entry] = {}

    def new(entry: Entry) -> Entry:
        return plain.get(entry[0], entry)

    for number, node in enumerate(old):
        nodes[number] = {**node, "inputs": list(map(new, node["inputs"]))}
        if node["op"] in _HEADS and node["inputs"]:
            plain[number] = _forward_pass(nodes[number], nodes)
    evaluation = list(map(new, graph["heads"]))
    training, logits, outputs = list(evaluation), {}, dict[int, int]()
    for position, entry in enumerate(graph["heads"]):
        steps, number = [], entry[0]
        while old[number]["op"] in _REARRANGING and old[number]["inputs"]:
            steps.append(old[number])
            number = old[number]["inputs"][0][0]
        if number in plain:
            outputs.setdefault(number, position)
            if old[number]["op"] in _NORMALISING:
                logits[position] = old[number]
            if old[number]["op"] not in _MAKE_LOSS:
                training[position] = _rearranged(nodes[number]["inputs"][0], steps, nodes)
    notes = [_note(graph, number, outputs.get(number)) for number in plain]
    whole = {**graph, "nodes": nodes}
    return PlainGraphs(whole, training, evaluation, logits, list(filter(None, notes)))


def _flag(head: Json, name: str) -> bool:
    return head.get("attrs", {}).get(name, "").lower() in ("true", "1")


def _number(head: Json, name: str, default: float) -> float:
    try:
        return float(head.get("attrs", {}).get(name, default))
    except ValueError:
        return default


def _forward_pass(head: Json, nodes: list[Json]) -> Entry:
    operator, name, x = head["op"], head["name"], head["inputs"][0]
    if operator == "LogisticRegressionOutput":
        return append(nodes, "sigmoid", name, x)
    if operator not in _SOFTMAX:
        # Without a gradient, MakeLoss is how a training graph returns what is no loss.
        is_blocked = operator in _MAKE_LOSS and not _number(head, "grad_scale", 1)
        return append(nodes, "BlockGrad", name, x) if is_blocked else x
    if _flag(head, "multi_output") or _is_a_table(nodes[x[0]]):
        return append(nodes, "softmax", name, x, axis="1")
    if _flag(head, "preserve_shape"):
        return append(nodes, "softmax", name, x, axis="-1")
    rows = append(nodes, "softmax", name, append(nodes, "Flatten", f"{name}_rows", x), axis="1")
    return append(nodes, "reshape_like", f"{name}_shaped", rows, x)


def _is_a_table(node: Json) -> bool:
    """Whether its output is sure to have two axes."""
    flattens = node.get("attrs", {}).get("flatten", "true").lower() in ("true", "1")
    return node["op"] == "Flatten" or (node["op"] == "FullyConnected" and flattens)


def _rearranged(x: Entry, steps: list[Json], nodes: list[Json]) -> Entry:
    for step in reversed(steps):
        if step["op"] != "BlockGrad":  # A head trained all the same.
            x = append(nodes, step["op"], f"{step['name']}_logits", x)
            nodes[-1]["attrs"] = step.get("attrs", {})
    return x


def _note(graph: Json, number: int, position: int | None) -> str | None:
    head = graph["nodes"][number]
    operator, is_alone = head["op"], len(graph["heads"]) == 1
    scale = _number(head, "grad_scale", 1)
    if operator in _MAKE_LOSS and not scale:
        return None
    if position is None:
        source = graph["nodes"][head["inputs"][0][0]]["name"]
        return (
            f"{head['name']} ({operator}) feeds other layers, and adds no loss of its own. To "
            f"train on its input, name {source!r} as an output."
        )
    subject = f"{'The output' if is_alone else f'Output {position}'}, {head['name']} ({operator}),"
    scaled = f", times {scale:g} (grad_scale)" * (scale != 1)
    if operator in _MAKE_LOSS:
        divisor = {
            "batch": ", over the batch size",
            "valid": f", over the number of values above {_number(head, 'valid_thresh', 0):g}",
        }.get(head.get("attrs", {}).get("normalization"), "")
        use = "loss_fn=None trains on its mean" if is_alone else "Let loss_fn add it in"
        return f"{subject} is a loss already. {use}; MXNet trained on its sum{divisor}{scaled}."
    if operator == "SVMOutput":
        margin, factor = _number(head, "margin", 1), _number(head, "regularization_coefficient", 1)
        term = f"relu({margin:g} - sign * score){' ** 2' * (not _flag(head, 'use_linear'))}"
        return (
            f"{subject} gives scores. No named loss matches it: MXNet trained on the sum of "
            f"{factor:g} * {term}, where sign is 1 for the label's class and -1 for the others."
        )
    gives = "logits in training and probabilities in evaluation"
    return (
        f"{subject} gives {gives if operator in _NORMALISING else 'its prediction'}, and takes no "
        f'label. Its loss_fn is "{_NAMED_LOSSES[operator]}"{scaled}{_details(graph, head)}.'
    )


def _details(graph: Json, head: Json) -> str:
    """How the head's own loss differs from the named one."""
    parts = []
    if head["op"] == "LinearRegressionOutput":
        parts.append(", halved")
    if _flag(head, "use_ignore"):
        label = _number(head, "ignore_label", -1)
        parts.append(f", with the label {label:g} changed to {IGNORED_LABEL} (ignore_label)")
    if smoothing := _number(head, "smooth_alpha", 0):
        parts.append(f", on targets that share {smoothing:g} among the other classes")
    if _flag(head, "preserve_shape") and not _flag(head, "multi_output"):
        parts.append(", with the classes moved from the last axis to axis 1")
    normalization = head.get("attrs", {}).get("normalization", "null")
    if normalization == "null":
        parts.append(". That is a mean, where MXNet summed over the batch (normalization=null)")
    elif normalization == "batch" and _flag(head, "use_ignore"):
        parts.append(". MXNet's mean counted the ignored labels too (normalization=batch)")
    for number, output, *_ in head["inputs"][1:2]:
        label = graph["nodes"][number]
        if len(label["inputs"]) > 1:
            returned = [
                n for n, entry in enumerate(graph["heads"]) if _ends(graph, entry, number, output)
            ]
            name = f"{label['name']}_output{output}"
            where = f"output {returned[0]}" if returned else f"{name!r}: name that as an output"
            parts.append(f". The graph computes its label, as {where}")
    return "".join(parts)


def _ends(graph: Json, entry: Entry, number: int, output: int) -> bool:
    """Whether `entry` returns that output of that node."""
    node = graph["nodes"][entry[0]]
    source = node["inputs"][0] if node["op"] in (*_MAKE_LOSS, "BlockGrad") else entry
    return list(source[:2]) == [number, output]
