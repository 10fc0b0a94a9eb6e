"""What is wrong with the batches, whatever the model."""

from collections import defaultdict
from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from neutral_train.debug.diagnosis_context import DiagnosisContext
from neutral_train.debug.finding import ERROR, WARNING, Finding
from neutral_train.debug.model_probe import numpy_leaves
from neutral_train.debug.nonfinite_counts import count_nonfinite
from neutral_train.utils.nested import leaves_with_paths


def check_data(context: DiagnosisContext) -> Iterator[Finding]:
    by_path: dict[str, list[NDArray[Any]]] = defaultdict(list)
    for batch in context.batches:
        for path, values in leaves_with_paths(batch, "batch"):
            if isinstance(values, np.ndarray) and values.dtype.kind in "biuf" and values.size:
                by_path[path].append(values)
    for path, arrays in by_path.items():
        for number, counts in enumerate(map(count_nonfinite, arrays)):
            if counts.has_nan_or_posinf:
                message = f"{path} has {counts} in batch {number}. Drop or fill those samples."
                yield Finding("nonfinite_data", ERROR, message)
                break
    if not by_path:
        return
    # The largest and most varied array is taken for the input. Others may be masks or targets.
    fed = [path for path in by_path if context.loss_fn is None or path.startswith("batch[0]")]
    path = max(fed or by_path, key=lambda at: (by_path[at][0].size, np.unique(by_path[at][0]).size))
    inputs = by_path[path]
    probe = context.probe
    takes_indices = any(
        probe.describe(at).kind == "embedding" or probe.type_of(at) == "EmbeddingBag"
        for at in probe.layers
    )
    if not takes_indices:
        yield from _check_range(path, inputs)
    samples = [sample.tobytes() for values in inputs for sample in np.atleast_1d(values)]
    if len(samples) > 1 and len(set(samples)) == 1:
        yield Finding(
            "constant_input",
            ERROR,
            f"{path} is constant: all {len(samples)} samples are the same. Check that the dataset "
            "uses its index, and that a cast or a scale has not rounded everything away.",
        )
    else:
        yield from _check_repeats(context.batches, inputs, samples)


def _check_range(path: str, inputs: list[NDArray[Any]]) -> Iterator[Finding]:
    values = np.concatenate([each[np.isfinite(each)] for each in inputs]).astype(np.float64)
    low, high = values.min(initial=np.inf), values.max(initial=-np.inf)
    if low >= 0 and 64 < high <= 255:
        yield Finding(
            "unnormalised_input",
            WARNING,
            f"{path} runs from {low:g} to {high:g}, like raw 0..255 pixels. Divide by 255 or "
            "normalise it, unless the model does so itself.",
        )
    elif max(high, -low) > 1000:
        yield Finding(
            "unnormalised_input",
            WARNING,
            f"{path} runs from {low:.3g} to {high:.3g}. Normalise it: subtract each feature's "
            "mean, and divide by its deviation.",
        )


def _check_repeats(
    batches: list[Any], inputs: list[NDArray[Any]], samples: list[bytes]
) -> Iterator[Finding]:
    fix = (
        "Check that the dataset uses its index, that a stream is split among its workers, and "
        "that nothing sets a seed for each batch."
    )
    # Few possible values repeat by chance.
    if inputs[0].size < 4 or (inputs[0].ndim < 3 and len(np.unique(inputs[0])) < 3):
        return
    contents = [b"".join(array.tobytes() for array in numpy_leaves(batch)) for batch in batches]
    for number, content in enumerate(contents):
        if (first := contents.index(content)) < number:
            message = f"The loader repeats itself: batch {number} is the same as batch {first}."
            yield Finding("repeated_data", WARNING, f"{message} {fix}")
            return
    count, distinct = len(samples), len(set(samples))
    if distinct <= count / 2 and inputs[0][0].size >= 4:
        message = f"The loader repeats itself: {count} samples hold {distinct} different ones."
        yield Finding("repeated_data", WARNING, f"{message} {fix}")
