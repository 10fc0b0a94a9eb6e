"""Random changes to a training image."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from neutral_train.utils.checks import check_bool, check_number


@dataclass(frozen=True)
class Augmentation:
    """Draws from NumPy's global generator, which the Loader seeds for each sample."""

    flip: bool = False
    flip_vertical: bool = False
    zoom: float = 0.0
    shift: float = 0.0
    colour: float = 0.0

    def __post_init__(self) -> None:
        for name in ("flip", "flip_vertical"):
            check_bool(name, getattr(self, name))
        for name in ("zoom", "shift", "colour"):
            check_number(name, getattr(self, name), below=1)

    def draw_framing(self) -> tuple[float, list[float]]:
        """Return a scale, and a shift down and across as shares of the sides."""
        zoom = (1 + self.zoom) ** np.random.uniform(-1, 1)
        return zoom, np.random.uniform(-self.shift, self.shift, 2).tolist()

    def draw_flips(self) -> tuple[bool, bool]:
        """Return whether to mirror left and right, and top and bottom."""
        across = self.flip and np.random.random() < 0.5
        return across, self.flip_vertical and np.random.random() < 0.5

    def recoloured(self, pixels: NDArray[Any], white: float) -> NDArray[Any]:
        """`pixels` are (channels, height, width)."""
        if not self.colour:
            return pixels
        factors = 1 + np.random.uniform(-self.colour, self.colour, 3)
        brightness, contrast, saturation = factors.tolist()
        grey = pixels.mean(axis=0)
        level = float(grey.mean())
        pixels = (pixels - grey) * saturation + grey
        return np.asarray((((pixels - level) * contrast + level) * brightness).clip(0, white))
