"""Starts a classifier from another's weights."""

from collections.abc import Sequence
from typing import Any

import numpy as np

import neutral_train as nt
from neutral_train.backend.registry import wrap_model
from neutral_train.backend.weight_names import BATCH_COUNTER
from neutral_train.utils.checks import BadArgument
from neutral_train.utils.text import printable
from neutral_train.weights.loading import load_what_fits

_FIX = (
    "model.backbone takes a classifier of the model's kind, or null to start from random weights."
)


def load_backbone(model: Any, source: str, shape: Sequence[int]) -> str:
    """All must fit but the last layer, which starts afresh if the number of classes differs."""
    nt.predict(model, np.zeros((1, *shape), np.float32))  # Gluon infers shapes from a first call.
    try:
        report, _ = load_what_fits(model, source)  # A new head is no cause for a warning.
    except nt.errors.NeutralTrainError as error:
        raise BadArgument(f"{error} {_FIX}", "backbone") from error
    last = list(wrap_model(model).state())[-1].rpartition(".")[0]
    fresh = {name.rpartition(".")[0] for name in (*report.missing, *report.mismatched)}
    if fresh - {last} or len({name.rpartition(".")[0] for name in report.unused}) > 1:
        raise BadArgument(f"{source} does not fit the model: {report}. {_FIX}", "backbone")
    count = sum(not name.endswith(BATCH_COUNTER) for name in report.loaded)
    return printable(f"Backbone: {count} arrays from {source}")
