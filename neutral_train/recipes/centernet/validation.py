"""Scores a detector on held-out images, and shows what it sees."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

import neutral_train as nt
from neutral_train.recipes.centernet.boxes import Detections, LabelledImage
from neutral_train.recipes.centernet.detector import Detector
from neutral_train.recipes.centernet.drawing import draw_boxes, draw_heatmap
from neutral_train.recipes.centernet.metrics import nanmean, voc_average_precisions
from neutral_train.utils.text import printable, table

MAP_METRIC = "mAP"
SHOWN_SCORE = 0.3
_NUM_PICTURES = 4


@dataclass
class Validation:
    """The function of an EvalHook."""

    detector: Detector
    images: Sequence[LabelledImage]
    log_image: Callable[..., None] | None = None

    def __call__(self) -> dict[str, float]:
        classes = self.detector.classes
        found = self.detector.detect_all(self.images, self.detector.inputs.batch_size)
        if self.log_image is not None and nt.is_main_process():
            self._show(found[:_NUM_PICTURES], self.log_image)
        precisions = voc_average_precisions(self.images, found, len(classes))
        named = zip(classes, precisions, strict=True)
        by_class = {f"AP/{printable(name)}": ap for name, ap in named if not math.isnan(ap)}
        return {MAP_METRIC: nanmean(precisions), **by_class}

    def _show(self, found: Sequence[Detections], log_image: Callable[..., None]) -> None:
        detector = self.detector
        images = [labelled.open() for labelled in self.images[: len(found)]]
        boxes, heatmaps = [], []
        for image, detections, heatmap in zip(images, found, detector.maps(images)[0], strict=True):
            letterbox = detector.letterbox(image)
            fitted = letterbox.apply(image)
            shown = detections.select(detections.scores >= SHOWN_SCORE)
            shown = shown._replace(boxes=letterbox.to_input(shown.boxes))
            boxes.append(draw_boxes(fitted, shown, detector.classes))
            heatmaps.append(draw_heatmap(fitted, heatmap))
        for tag, pictures in (("predictions", boxes), ("heatmaps", heatmaps)):
            log_image(tag, np.stack([np.asarray(each) for each in pictures]), layout="NHWC")


def score_table(by_class: Mapping[str, float], mean: float) -> str:
    rows = [*by_class.items(), ("mAP@0.5", mean)]
    cells = [(name, "no objects" if math.isnan(ap) else f"{ap:.3f}") for name, ap in rows]
    return table([("class", "AP@0.5"), *cells], right=(1,))
