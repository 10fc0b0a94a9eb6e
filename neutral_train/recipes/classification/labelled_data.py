"""What every classification reader returns."""

from collections.abc import Collection
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from neutral_train.backend.values import to_numpy
from neutral_train.errors import DataError
from neutral_train.utils.checks import listing, type_name
from neutral_train.utils.limits import MOST_CLASSES
from neutral_train.utils.nested import leaves
from neutral_train.utils.text import printable


@dataclass
class LabelledData:
    """Datasets of (input, class index). Images are (channels, height, width)."""

    train: Any
    val: Any
    num_classes: int
    split: str = "held out"  # What `val` is called.
    is_pixels: bool = True  # From 0 to 1, so that a photograph can be made into an input.
    trained_on: Collection[int] = ()  # The fingerprints of image files.
    held_out: Collection[int] = ()

    def __post_init__(self) -> None:
        if not len(self.train):
            raise DataError("No sample is left to train on. Add data, or lower data.holdout.")
        if self.num_classes > MOST_CLASSES:
            raise DataError(
                f"The labels reach {self.num_classes - 1}, and the limit is {MOST_CLASSES}. "
                "Number the classes from 0 up, without gaps."
            )
        if self.val is not None and not len(self.val):
            self.val = None
        self.input_shape = tuple(to_numpy(self.train[0][0]).shape) or (1,)

    @property
    def classes(self) -> list[str]:
        """Classes with no names are called by their numbers."""
        return list(map(str, getattr(self.train, "classes", range(self.num_classes))))

    def describe(self) -> str:
        classes = _class_names(self.train)
        names = f" ({listing(classes, 10)})" if classes else ""
        return (
            f"{len(self.train)} training and {len(self.val or ())} held-out samples of shape "
            f"{'x'.join(map(str, self.input_shape))}, {self.num_classes} classes{names}"
        )


def _class_names(dataset: Any) -> list[str]:
    return [printable(str(name)) for name in getattr(dataset, "classes", ())]


def split_each_class(labels: NDArray[Any], holdout: float) -> tuple[NDArray[Any], NDArray[Any]]:
    """Return the indices to train on and to hold out: the same random share of each class.

    The choice does not depend on the run's seed, so that runs can be compared.
    """
    held = np.zeros(len(labels), bool)
    generator = np.random.RandomState(0)
    for label in np.unique(labels):
        members = generator.permutation(np.flatnonzero(labels == label))
        held[members[: min(round(len(members) * holdout), len(members) - 1)]] = True
    return np.flatnonzero(~held), np.flatnonzero(held)


def check_float_input(data: LabelledData, name: str) -> None:
    """A user's own model may take anything, but the recipe's models take one array of floats."""
    given = data.train[0][0]
    arrays = list(leaves(given))
    if len(arrays) == 1 and hasattr(arrays[0], "dtype"):
        dtype = to_numpy(arrays[0]).dtype
        is_float, kind = dtype.kind == "f", f"an array of {dtype}"
    else:
        is_float, kind = isinstance(given, float), type_name(given)
    if is_float:
        return
    raise DataError(
        f"This model takes one array of floats, but the first input of {name} is {kind}. Return "
        "np.asarray(input, np.float32), scaled as the model needs, with an image's channels first."
    )


def from_user(result: Any, name: str) -> LabelledData:
    """Accept a dataset, or a pair (train, validation), from a user's function."""
    is_pair = isinstance(result, tuple) and len(result) == 2
    train, val = result if is_pair else (result, None)
    for dataset in (train, val) if val is not None else (train,):
        is_dataset = hasattr(dataset, "__len__") and hasattr(dataset, "__getitem__")
        sample = dataset[0] if is_dataset and len(dataset) else None
        if not isinstance(sample, (tuple, list)) or len(sample) != 2:
            raise DataError(
                f"{name} must return a dataset of (input, label) samples, or a tuple of two such "
                f"datasets, but gave {type_name(dataset)} with a first sample of "
                f"{type_name(sample)}."
            )
        if isinstance(sample[1], str):
            raise DataError(
                f"{name} gives the label {sample[1]!r:.40}. Give each class's number, from 0 up, "
                "and put the names in the dataset's `classes` list."
            )
    if hasattr(train, "classes"):
        classes, held_out = _class_names(train), _class_names(val)
        if held_out != classes[: len(held_out)]:
            raise DataError(
                f"The datasets of {name} number their classes differently: {listing(classes)} for "
                f"training, and {listing(held_out)} held out. Give both the same classes."
            )
        return LabelledData(train, val, len(train.classes), is_pixels=False)
    labels = (each[index][1] for each in (train, val or ()) for index in range(len(each)))
    num_classes = 1 + max(int(to_numpy(label).max()) for label in labels)
    return LabelledData(train, val, num_classes, is_pixels=False)
