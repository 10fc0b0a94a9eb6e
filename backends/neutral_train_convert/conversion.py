"""Converts, and verifies the result wherever that is possible."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from neutral_train.backend.registry import get_backend
from neutral_train.errors import ConversionError, MissingDependencyError
from neutral_train.utils.checks import listing
from neutral_train_convert.building import ConvertedModel, convert
from neutral_train_convert.checks.differences import InputNeeded
from neutral_train_convert.export import ExampleInput, Export
from neutral_train_convert.translate import translate

if TYPE_CHECKING:
    from neutral_train_convert.checks.verification import Verification


class Conversion(NamedTuple):
    converted: ConvertedModel
    verdict: str
    verification: "Verification | None" = None

    @property
    def notes(self) -> list[str]:
        return [*self.converted.notes, *(self.verification.notes if self.verification else ())]


def convert_and_verify(
    export: Export, inputs: Sequence[ExampleInput], verifies: bool = True
) -> Conversion:
    """`inputs` holds a shape or an array for each input, or nothing."""
    if inputs:
        export.ranks = _ranks(export, inputs)
    converted = convert(export)
    if not verifies:
        return Conversion(converted, "Not verified, as asked.")
    try:
        get_backend("mxnet")
    except MissingDependencyError as error:
        return Conversion(converted, f"Not verified against MXNet. {error}")
    from neutral_train_convert.checks.verification import verify
    from neutral_train_convert.mxnet_graphs.shapes import guess_shapes

    if not (inputs := inputs or guess_shapes(export, converted.inputs) or ()):
        raise InputNeeded(
            f"{export.origin} does not tell the shape of {listing(converted.inputs)}, and no usual "
            "one fits. The check needs a shape for each input, such as 2x1x8x8."
        )
    verification = verify(converted, inputs)
    return Conversion(converted, str(verification), verification)


def _ranks(export: Export, inputs: Sequence[ExampleInput]) -> dict[str, int]:
    names = export.inputs or list(translate(export).inputs)
    if len(inputs) != len(names):
        raise ConversionError(
            f"{export.origin} takes {len(names)} inputs ({listing(names)}), but "
            f"{len(inputs)} shapes were given."
        )
    ranks = (each.ndim if isinstance(each, np.ndarray) else len(each) for each in inputs)
    return dict(zip(names, ranks, strict=True))
