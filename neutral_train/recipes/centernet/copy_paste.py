"""Copy-paste augmentation for small objects (Kisantal et al., 2019).

The backbone's cells are as large as these objects, so the network needs many examples to learn
where one lies in its cell. Copies give it more at no cost to the step.
"""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from PIL import Image

from neutral_train.recipes.centernet.boxes import Array, LabelledImage, area, clipped, intersection
from neutral_train.recipes.centernet.inputs import LEAST_VISIBLE, BoxAugmentation, Letterbox

_SIDES = (4, 56)  # Of a small object, in pixels of the input. Smaller boxes are mostly slips.
_FADES = (0.25, 0.6)  # Of a side. The margins vary, so that a seam does not give the box away.
_COPIES = 3  # Of one object, as each costs the decoding of its image.
_PLACES = 12  # That are tried for a copy.
_OUTWARDS = np.array([-1, -1, 1, 1])


class CopyPaste:
    """Draws from NumPy's global generator, as the other augmentations do."""

    def __init__(
        self, images: Sequence[LabelledImage], size: tuple[int, int], augmentation: BoxAugmentation
    ) -> None:
        self._images, self._size, self._augmentation = images, size, augmentation
        found = [self._small_objects(image) for image in images]
        self._owners = np.repeat(np.arange(len(found)), [len(each) for each in found])
        self._objects = np.concatenate(found)

    def __call__(self, sample: LabelledImage) -> LabelledImage:
        count = self._augmentation.paste
        for start in range(0, count, _COPIES):
            # With fewer small objects than images some draws are blank, or a few would swamp a set.
            drawn = np.random.randint(max(len(self._objects), len(self._images)))
            if drawn < len(self._objects):
                donor, index = self._images[self._owners[drawn]], self._objects[drawn]
                sample = self._with_copies(sample, donor, index, min(_COPIES, count - start))
        return sample

    def _scale(self, image: LabelledImage) -> float:
        return Letterbox.fit(image.size, self._size).width / image.size[1]

    def _small_objects(self, image: LabelledImage) -> Array:
        starts, ends = np.hsplit(image.boxes, 2)
        sides = (ends - starts) * self._scale(image)
        is_small = (sides > _SIDES[0]) & (sides <= _SIDES[1])
        is_whole = (starts > 2) & (ends < np.array(image.size[::-1]) - 2)
        return np.flatnonzero((is_small & is_whole).all(axis=1) & ~image.difficult & ~image.crowd)

    def _with_copies(
        self, sample: LabelledImage, donor: LabelledImage, index: int, count: int
    ) -> LabelledImage:
        box = donor.boxes[index]
        if _covers_any(box, np.delete(donor.boxes, index, axis=0)):
            return sample  # Its neighbour would come along with no label.
        source, canvas = donor.open(), sample.open().copy()
        for _ in range(count):
            zoom, _ = self._augmentation.draw_framing()
            patch, inner = _cut_out(source, box, zoom * self._scale(donor) / self._scale(sample))
            room = np.subtract(canvas.size, patch.size)
            corners = (np.random.random((_PLACES, 2)) * room).astype(int)
            places = inner + np.tile(corners, 2)
            freest = intersection(places, sample.boxes).sum(axis=1).argmin()
            if room.min() >= 0 and not _covers_any(places[freest], sample.boxes):
                canvas.paste(patch, tuple(corners[freest].tolist()), _mask(patch.size, inner))
                sample = _with_box(sample, places[freest], donor.labels[index])
        return replace(sample, source=canvas)


def _grown(box: Array, shares: Array | float) -> Array:
    return np.asarray(box + _OUTWARDS * np.tile(box[2:] - box[:2], 2) * shares)[None]


def _covers_any(box: Array, others: Array) -> bool:
    shared = intersection(_grown(box, _FADES[0]), others)
    return bool((shared > LEAST_VISIBLE * area(others)).any())


def _cut_out(image: Image.Image, box: Array, scale: float) -> tuple[Image.Image, Array]:
    """Return the object with margins, and its box in that patch."""
    [region] = clipped(_grown(box, np.random.uniform(*_FADES, 4)), image.size[::-1])
    sides = region[2:] - region[:2]
    width, height = np.ceil(sides * scale).astype(int).tolist()
    patch = image.resize((width, height), Image.Resampling.BICUBIC, tuple(region.tolist()))
    return patch, (box - np.tile(region[:2], 2)) * np.tile(patch.size / sides, 2)


def _mask(size: tuple[int, int], box: Array) -> Image.Image:
    """Opaque over the box, and fading from there to the patch's edges."""
    across, down = (
        np.interp(np.arange(side) + 0.5, [0, box[axis], box[axis + 2], side], [0, 1, 1, 0])
        for axis, side in enumerate(size)
    )
    return Image.fromarray(np.round(255 * np.outer(down, across)).astype(np.uint8))


def _with_box(sample: LabelledImage, box: Array, label: int) -> LabelledImage:
    return replace(
        sample,
        boxes=np.vstack([sample.boxes, box]),
        labels=np.append(sample.labels, label),
        difficult=np.append(sample.difficult, False),
        crowd=np.append(sample.crowd, False),
        areas=np.append(sample.areas, area(box[None])),
    )
