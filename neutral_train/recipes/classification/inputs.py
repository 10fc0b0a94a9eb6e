"""Makes a model's input from pixels between 0 and 1."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from neutral_train.recipes.augmentation import Augmentation
from neutral_train.utils.checks import BadArgument

Pixels = NDArray[np.float32]


class Normalisation:
    """Each is given for red, green and blue. A grey image gets three channels by it."""

    def __init__(self, mean: Sequence[float], std: Sequence[float]) -> None:
        self.mean, self.std = _by_channel("mean", mean), _by_channel("std", std)
        if not self.std.all():
            raise BadArgument("std must not be 0.", "std")

    def __call__(self, pixels: Pixels) -> Pixels:
        return (pixels - self.mean) / self.std


def _by_channel(name: str, given: Any) -> Pixels:
    values = list(given) if isinstance(given, (list, tuple)) else [given] * 3
    if len(values) != 3 or not all(type(each) in (int, float) for each in values):
        raise BadArgument(f"{name} must be a number, or a list of three, not {given!r}.", name)
    return np.array(values, np.float32)[:, None, None]


@dataclass
class _Prepared:
    dataset: Any
    normalisation: Normalisation | None
    augmentation: Augmentation
    classes: list[str]

    def __len__(self) -> int:
        return len(self.dataset)

    def __getitem__(self, index: int) -> tuple[Pixels, Any]:
        pixels, label = self.dataset[index]
        pixels = _augmented(pixels, self.augmentation)
        return self.normalisation(pixels) if self.normalisation else pixels, label


def prepared(
    dataset: Any,
    classes: list[str],
    normalisation: Normalisation | None,
    augmentation: Augmentation | None = None,
) -> Any:
    augmentation = augmentation or Augmentation()
    if normalisation is None and augmentation == Augmentation():
        return dataset
    return _Prepared(dataset, normalisation, augmentation, classes)


def _augmented(pixels: Pixels, augmentation: Augmentation) -> Pixels:
    if augmentation.zoom or augmentation.shift:
        zoom, (down, across) = augmentation.draw_framing()
        height, width = pixels.shape[1:]
        left = width * (0.5 - (0.5 + across) / zoom)
        top = height * (0.5 - (0.5 + down) / zoom)
        source = (left, top, left + width / zoom, top + height / zoom)
        how = (width, height), Image.Transform.EXTENT, source, Image.Resampling.BILINEAR
        pixels = np.array(
            [Image.fromarray(each).transform(*how, fillcolor=float(each.mean())) for each in pixels]
        )
    across, down = augmentation.draw_flips()
    pixels = pixels[:, :: -1 if down else 1, :: -1 if across else 1]
    return np.ascontiguousarray(augmentation.recoloured(pixels, 1))
