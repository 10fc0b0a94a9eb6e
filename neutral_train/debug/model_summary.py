"""A table of a model's layers."""

import math
from dataclasses import dataclass
from typing import Any

from neutral_train.backend.contracts import Form, Shape
from neutral_train.debug.model_probe import ModelProbe, ancestors
from neutral_train.debug.shapes import trace_shapes
from neutral_train.debug.trace import CallNode
from neutral_train.utils.checks import check_int
from neutral_train.utils.text import bytes_text, shapes_text, table


@dataclass
class LayerSummary:
    name: str
    type: str
    output_shapes: list[Shape]  # Empty for a layer that was not called.
    output_bytes: int
    num_params: int = 0  # A shared parameter counts once, in its first row.
    num_trainable: int = 0

    @property
    def trainable(self) -> bool:
        return self.num_trainable > 0


@dataclass(repr=False)
class Summary:
    """The result of `summary`. It prints as a table.

    Attributes:
        layers: The rows. Each has `name`, `type`, `output_shapes`, `output_bytes`, `num_params`,
            `num_trainable` and `trainable`.
        output_shapes: The shape of each of the model's outputs.
        parameter_bytes: The parameters' memory, counted in the model's float type.
    """

    layers: list[LayerSummary]
    output_shapes: list[Shape]
    parameter_bytes: int

    @property
    def num_params(self) -> int:
        """The number of values in all parameters. Shared ones count once, and buffers never."""
        return sum(layer.num_params for layer in self.layers)

    @property
    def num_trainable(self) -> int:
        """The number of values in the parameters that get gradients."""
        return sum(layer.num_trainable for layer in self.layers)

    def __repr__(self) -> str:
        heading = ("Layer", "Type", "Output", "Memory", "Parameters", "Trainable")
        in_layers = bytes_text(sum(layer.output_bytes for layer in self.layers))
        memory = f"{bytes_text(self.parameter_bytes)} of parameters, {in_layers} of layer outputs"
        totals = [
            ("Outputs", shapes_text(self.output_shapes)),
            ("Parameters", f"{self.num_params:,}, of which {self.num_trainable:,} are trainable"),
            ("Memory", memory),
        ]
        return f"{table([heading, *map(_row, self.layers)], right=(3, 4))}\n\n{table(totals)}"


def _row(layer: LayerSummary) -> tuple[str, ...]:
    trainable = {0: "no", layer.num_params: "yes"}.get(layer.num_trainable, "partly")
    return (
        layer.name or "(model)",
        layer.type,
        shapes_text(layer.output_shapes) or "not called",
        bytes_text(layer.output_bytes) if layer.output_bytes else "",
        f"{layer.num_params:,}" if layer.num_params else "",
        trainable if layer.num_params else "",
    )


def summary(model: Any, *inputs: Any, mode: str = "eval", depth: int | None = None) -> Summary:
    """List a model's layers in the order that they are called, with output shapes and sizes.

    Args:
        model: A model of either framework, or any part of one. It does not change.
        *inputs: For each argument of `forward`, an array or a shape with the batch axis. Or one
            dict batch, as the Trainer takes it.
        mode: "eval" or "train".
        depth: Layers that are nested deeper than this join their block's row. None shows all.

    Returns:
        The table.

    Raises:
        ShapeError: A layer refuses its input. The message names it.

    Example:
        model = nn.Sequential(nn.Conv2d(3, 8, 3), nn.ReLU())
        print(nt.debug.summary(model, (1, 3, 32, 32)))
    """
    depth = None if depth is None else check_int("depth", depth, 1)
    probe = ModelProbe(model)
    found = trace_shapes(probe, list(inputs), mode)
    parameters = probe.model.parameters()
    owners = {name: probe.owner(name) for name in parameters}
    with_weights, state = set(owners.values()), probe.model.state()
    calls = list(found.trace.calls)
    has_been_called = {call.path for call in calls}
    rows: list[LayerSummary] = []
    for call in calls:
        is_end = not call.children or _level(call) == depth
        if (depth is None or _level(call) <= depth) and (is_end or call.path in with_weights):
            size = sum(map(_num_bytes, call.outputs or ())) if is_end else 0
            shapes = [form.shape for form in call.outputs or ()]
            rows.append(LayerSummary(call.path, probe.type_of(call.path), shapes, size))
    ends = {call.path for call in calls if not call.children or _level(call) == depth}
    first_rows = {row.name: row for row in reversed(rows)}
    for name, path in owners.items():
        # Attention uses the weights of its projection without calling it.
        if path not in first_rows and (depth or path not in has_been_called):
            path = next((end for end in ancestors(path) if end in ends), path)
        if path not in first_rows:
            rows.append(first_rows.setdefault(path, LayerSummary(path, probe.type_of(path), [], 0)))
        count = math.prod(found.parameters.get(name) or (int(name in state),))
        first_rows[path].num_params += count
        first_rows[path].num_trainable += count * parameters[name].is_trainable
    values = Form((sum(row.num_params for row in rows),), probe.model.float_type)
    return Summary(rows, [form.shape for form in found.outputs], _num_bytes(values))


def _level(call: CallNode) -> int:
    return 0 if call.parent is None else _level(call.parent) + 1


def _num_bytes(form: Form) -> int:
    bits = "".join(filter(str.isdigit, form.dtype.partition("_")[0])) or "8"
    return math.prod(form.shape) * int(bits) // 8
