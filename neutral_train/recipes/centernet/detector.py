"""A CenterNet with what it takes to use it: its classes, input size and decoding."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from PIL import Image

import neutral_train as nt
from neutral_train.recipes.centernet.boxes import Array, Detections, LabelledImage, area
from neutral_train.recipes.centernet.inputs import Letterbox, normalised
from neutral_train.recipes.centernet.maps import decode, non_max_suppression
from neutral_train.recipes.centernet.settings import InputSettings, ModelSettings
from neutral_train.recipes.centernet.views import View, views_for


@dataclass
class Detector:
    model: Any
    classes: list[str]
    inputs: InputSettings
    settings: ModelSettings

    @property
    def views(self) -> list[View]:
        return views_for(self.settings.flip_test, self.settings.shift_test)

    def maps(self, images: Sequence[Image.Image]) -> Sequence[Array]:
        """Return the batch's heatmaps, sizes and offsets."""
        pixels = [self.letterbox(image).pixels(image) for image in images]
        batch = normalised(np.stack(pixels))
        seen = [
            view.restored(nt.predict(self.model, view.of(batch)), self.inputs.size)
            for view in self.views
        ]
        return [np.mean(each, axis=0) for each in zip(*seen, strict=True)]

    def letterbox(self, image: Image.Image) -> Letterbox:
        return Letterbox.fit((image.height, image.width), self.inputs.size)

    def detect(
        self, images: Sequence[Image.Image], threshold: float = math.inf
    ) -> Iterator[Detections]:
        """Yield each image's boxes, in its own pixels. `top_k` cuts none that reach `threshold`."""
        for image, heatmap, sizes, offsets in zip(images, *self.maps(images), strict=True):
            found = decode(heatmap, sizes, offsets, self.settings.top_k, threshold)
            found = found._replace(boxes=self.letterbox(image).to_original(found.boxes))
            yield non_max_suppression(found.select(area(found.boxes) > 0), self.settings.nms)

    def detect_all(self, images: Sequence[LabelledImage], batch_size: int) -> list[Detections]:
        """Each rank takes a share of the images, and all get the whole result."""
        own: dict[int, Detections] = {}
        for batch in nt.data.Loader(range(len(images)), batch_size):
            indices = batch.tolist()
            own.update(zip(indices, self.detect([images[n].open() for n in indices]), strict=True))
        found = {n: each for share in nt.all_gather(own) for n, each in share.items()}
        return [found[n] for n in range(len(images))]
