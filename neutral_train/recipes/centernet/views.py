"""Test-time augmentation: the views of an image whose maps are averaged.

The backbone samples an image every 32 pixels, and no finer features reach the heads. So a box's
error depends on where its object falls in that grid, and partly cancels over shifted views.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from neutral_train.recipes.centernet.boxes import Array
from neutral_train.recipes.centernet.inputs import BACKBONE_STRIDE
from neutral_train.recipes.centernet.maps import STRIDE, mirrored

# Pixels down and across, in whole cells. Each axis has four places, evenly over the grid's step.
_SHIFTS = ((4, 4), (12, 20), (20, 12), (28, 28))


@dataclass(frozen=True)
class View:
    """The input at `top` and `left` in a canvas that is `margin` larger, then perhaps mirrored."""

    is_mirrored: bool = False
    top: int = 0
    left: int = 0
    margin: int = 0

    @property
    def padding(self) -> list[tuple[int, int]]:
        """Before and after, for the rows and then the columns."""
        return [(start, self.margin - start) for start in (self.top, self.left)]

    def window(self, size: Sequence[int]) -> list[tuple[int, int]]:
        """The cells that an input of `size` covers, as a range of rows and one of columns."""
        spans = zip((self.top, self.left), size, strict=True)
        return [(start // STRIDE, (start + side) // STRIDE) for start, side in spans]

    def of(self, batch: Array) -> Array:
        """`batch` is normalised, so that zeros are the letterbox's grey."""
        padded = np.pad(batch, [(0, 0), (0, 0), *self.padding])
        return padded[..., ::-1].copy() if self.is_mirrored else padded

    def restored(self, maps: Sequence[Array], size: Sequence[int]) -> list[Array]:
        """Turn this view's maps into those of the input."""
        rows, columns = (slice(*span) for span in self.window(size))
        upright = mirrored(*maps) if self.is_mirrored else maps
        return [each[..., rows, columns] for each in upright]


def views_for(flip: bool, shift: bool) -> list[View]:
    if shift:
        return [View(flip and n % 2 == 1, *at, BACKBONE_STRIDE) for n, at in enumerate(_SHIFTS)]
    return [View(), View(is_mirrored=True)] if flip else [View()]
