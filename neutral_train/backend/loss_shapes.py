"""The shape rules of the named losses, which every backend shares."""

from typing import Any

from numpy.typing import NDArray

from neutral_train.errors import DataError

LOSS_NAMES = ("cross_entropy", "mse", "l1", "bce_with_logits")
IGNORED_LABEL = -100

Shape = tuple[int, ...]


def squeezed(shape: Shape) -> Shape:
    return tuple(length for length in shape if length != 1)


def check_same_shape(loss: str, output: Shape, target: Shape) -> None:
    """Raise a `DataError` unless the shapes differ only in axes of length 1.

    Args:
        loss: The loss's name, for the message.
        output: The shape of the model's output.
        target: That of the target. Broadcasting (N, 1) against (N,) would be a silent bug.
    """
    if output != target and squeezed(output) != squeezed(target):
        raise DataError(
            f"The loss {loss!r} needs targets shaped like the model's output {tuple(output)}, "
            f"but they are {tuple(target)}."
        )


def label_shape(logits: Shape, target: Shape) -> Shape | None:
    """Return the shape of the class indices, or None where `target` holds probabilities.

    Args:
        logits: The shape of the model's output: (batch, classes, ...).
        target: The shape of the target. One that does not fit raises a `DataError`.
    """
    if len(logits) < 2:
        raise DataError(
            f"cross_entropy needs outputs of shape (batch, classes, ...), not {tuple(logits)}. "
            "Check that data_loader gives batches, not single samples. For one logit a sample, "
            "use 'bce_with_logits'."
        )
    if logits == target and logits[1] > 1:
        return None
    expected = (logits[0], *logits[2:])
    if expected != target and squeezed(expected) != squeezed(target):
        if len(logits) == 3 and tuple(target) == tuple(logits[:2]):
            raise DataError(
                f"cross_entropy got outputs {tuple(logits)}, which look like (batch, time, "
                "vocabulary), but it takes the classes on axis 1. Let the model swap its last "
                "two axes. For a language model, also shift the labels by one position."
            )
        raise DataError(
            f"cross_entropy got outputs {tuple(logits)} and targets {tuple(target)}. Targets must "
            f"be class indices of shape {expected}, or probabilities shaped like the outputs."
        )
    return expected


def check_labels(labels: NDArray[Any], num_classes: int) -> None:
    """Raise a `DataError` unless each label is a class index or `IGNORED_LABEL`.

    Args:
        labels: The targets of "cross_entropy", as integers or floats.
        num_classes: The number of the model's outputs.
    """
    if labels.dtype.kind == "f" and (labels % 1).any():
        raise DataError(
            "cross_entropy needs whole numbers as class indices, but a label has a fraction. For a "
            "regression use 'mse'; probabilities must be shaped like the outputs."
        )
    wrong = labels[((labels < 0) | (labels >= num_classes)) & (labels != IGNORED_LABEL)]
    if wrong.size:
        raise DataError(
            f"cross_entropy got the label {wrong.min() if wrong.min() < 0 else wrong.max():g}, but "
            f"the model has {num_classes} outputs. Labels run from 0 to {num_classes - 1}; "
            f"{IGNORED_LABEL} marks a sample to ignore."
        )
