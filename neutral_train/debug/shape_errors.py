"""Says which layer refused its input, what it got and what it expected."""

import re
from typing import Any

import numpy as np

from neutral_train.backend.contracts import Description, Form
from neutral_train.backend.registry import backend_of_array
from neutral_train.debug.model_probe import ModelProbe
from neutral_train.debug.trace import CallNode, Trace
from neutral_train.utils.nested import leaves
from neutral_train.utils.text import cause_line, shapes_text

_SHAPE_WORDS = re.compile(
    r"shape|size|dimension|\bdim\b|channel|elements|broadcast|\dD\b|kernel", re.I
)


def is_about_shapes(error: Exception) -> bool:
    if isinstance(error, (NotImplementedError, AttributeError, MemoryError)):
        return False
    return "out of memory" not in str(error) and _SHAPE_WORDS.search(str(error)) is not None


def shapes_and_dtypes(tree: Any) -> list[Form]:
    arrays = (leaf for leaf in leaves(tree) if backend_of_array(leaf))
    names = (
        (a.shape, str(getattr(a.dtype, "__name__", a.dtype)).rpartition(".")[2]) for a in arrays
    )
    return [Form(tuple(shape), dtype) for shape, dtype in names]


def explain_failure(probe: ModelProbe, trace: Trace, error: Exception) -> str:
    cause = f"The framework says: {cause_line(error)}"
    return cause if trace.failed is None else f"{describe_failed_call(probe, trace.failed)} {cause}"


def describe_failed_call(probe: ModelProbe, call: CallNode) -> str:
    got = shapes_text(form.shape for form in call.inputs) or "no array"
    name = probe.name(call.path)
    if returned := [child for child in call.children if child.has_returned]:
        gave = " and ".join(
            f"{child.path!r} gave {shapes_text(form.shape for form in child.outputs)}"
            for child in returned[-2:]
        )
        return f"The forward method of {name} got {got}, and failed after {gave}."
    description = probe.describe(call.path)
    expected = call.inputs and _expected(description, call.inputs[0].shape)
    expectation = f", but expects {expected}" if expected else ""
    return f"T{name[1:]} got {got}{expectation}."


def _expected(description: Description, shape: tuple[int, ...]) -> str | None:
    kind, settings = description
    count, kernel = settings.get("inputs"), settings.get("kernel_size")
    if kernel and len(shape) != len(kernel) + 2:
        rank = len(kernel)
        return f"{rank + 2} axes: the batch, {count or 'the'} channels and {rank} of space"
    if count and kind in ("dense", "layer_norm", "lstm", "gru", "rnn"):
        if settings.get("flatten"):
            return f"{count} features for each sample, not {np.prod(shape[1:], dtype=int)}"
        return f"{count} features on the last axis" if shape[-1:] != (count,) else None
    if count and kind != "embedding" and shape[1:2] != (count,):
        is_last = shape[-1:] == (count,)
        return f"{count} channels on axis 1" + ": move the last axis there" * is_last
    if kernel and kind != "conv_transpose" and not isinstance(settings["padding"], str):
        spacing = settings.get("dilation", [1] * len(kernel))
        least = [
            max(1, d * (k - 1) + 1 - 2 * p)
            for k, d, p in zip(kernel, spacing, settings["padding"], strict=True)
        ]
        if any(have < need for have, need in zip(shape[2:], least, strict=True)):
            return f"a size of at least {shapes_text([least])}"
    return None
