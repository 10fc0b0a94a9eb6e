"""What is scored in a dict batch: the output's `logits`, against the batch's `labels`."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from neutral_train.backend.contracts import Arrays, Model
from neutral_train.backend.loss_shapes import IGNORED_LABEL
from neutral_train.engine.model_call import LABELS
from neutral_train.errors import DataError
from neutral_train.utils.checks import type_name


def logits_of(output: Any) -> Any:
    """Return the `logits` of an output that has them, and any other as it is."""
    if isinstance(output, Mapping):
        return output.get("logits", output)
    return getattr(output, "logits", output)


def labels_of(batch: Mapping[str, Any]) -> Any:
    if LABELS not in batch:
        raise DataError(
            f"To be scored, a dict batch needs the key {LABELS!r}, but it has {list(batch)}. "
            "Rename the targets, or give batches of (inputs, *targets)."
        )
    return batch[LABELS]


def scored_rows(
    arrays: Arrays, model: Model, logits: Any, batch: Mapping[str, Any]
) -> tuple[Any, Any] | None:
    """Return a row of logits for each label that counts, and those labels. None if none counts.

    So no metric has to know of padding, or that a language model predicts the next token.
    """
    if not (arrays.is_array(logits) and arrays.is_array(batch[LABELS])):
        raise DataError(
            "A named metric or one with state needs an array of logits and one of labels, but the "
            f"output is {type_name(logits)} and the labels are {type_name(batch[LABELS])}. Return "
            "a dict with 'logits', or pass a function of your own."
        )
    shape, labels = tuple(logits.shape), arrays.to_numpy(model.aligned_labels(batch))
    is_like_an_image = len(shape) > 3 and labels.shape == (shape[0], *shape[2:])
    if labels.shape != shape[:-1] or is_like_an_image:
        if len(shape) == 3 and labels.ndim == 2 and labels.shape[1] != shape[2]:
            raise DataError(
                f"The logits {shape} do not line up with the labels {labels.shape}, as with CTC or "
                "prompt tuning. Leave the metrics out for the model's own loss, or pass a function."
            )
        return logits, batch[LABELS]
    is_regression = shape[-1] == 1 and labels.dtype.kind == "f"
    counted = np.flatnonzero((labels != IGNORED_LABEL) | (is_regression and labels.ndim == 1))
    if not counted.size:
        return None
    device = arrays.device_of(logits)
    rows = logits.reshape((-1, shape[-1]) if shape[-1] > 1 else (-1,))
    return rows[arrays.from_numpy(counted, device)], arrays.from_numpy(labels.flat[counted], device)
