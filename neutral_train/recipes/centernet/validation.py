"""Scores a detector on held-out images, and shows what it sees."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
from PIL import Image

import neutral_train as nt
from neutral_train.recipes.centernet.boxes import Detections, LabelledImage
from neutral_train.recipes.centernet.detector import Detector
from neutral_train.recipes.centernet.drawing import draw_boxes, draw_heatmap
from neutral_train.recipes.centernet.metrics import (
    coco_average_precisions,
    nanmean,
    voc_average_precisions,
)
from neutral_train.recipes.task import Scores
from neutral_train.utils.text import printable, table

MAP_METRIC = "mAP"
COCO_METRIC = "coco_AP"
SHOWN_SCORE = 0.3
_NUM_PICTURES = 4


def average_precisions(
    detector: Detector, images: Sequence[LabelledImage]
) -> tuple[list[Detections], dict[str, float], dict[str, float]]:
    """Return the detections, each class's AP by VOC's rule, and COCO's APs."""
    classes = detector.classes
    found = detector.detect_all(images, detector.inputs.batch_size)
    by_class = dict(zip(classes, voc_average_precisions(images, found, len(classes)), strict=True))
    return found, by_class, coco_average_precisions(images, found, len(classes))


@dataclass
class Validation:
    detector: Detector
    images: Sequence[LabelledImage]

    def __call__(self) -> Scores:
        found, named, coco = average_precisions(self.detector, self.images)
        by_class = {f"AP/{printable(name)}": ap for name, ap in named.items() if not math.isnan(ap)}
        values = {MAP_METRIC: nanmean(list(named.values())), COCO_METRIC: coco["AP"], **by_class}
        pictures = self._pictures(found[:_NUM_PICTURES]) if nt.is_main_process() else {}
        return Scores(values, score_table(named, coco), pictures)

    def _pictures(self, found: Sequence[Detections]) -> dict[str, Image.Image]:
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
        rows = {"predictions": boxes, "heatmaps": heatmaps}
        return {
            name: Image.fromarray(np.hstack(list(map(np.asarray, row))))
            for name, row in rows.items()
        }


def score_table(by_class: Mapping[str, float], coco: Mapping[str, float]) -> str:
    rows = [*by_class.items(), ("mAP@0.5", nanmean(list(by_class.values())))]
    cells = [(name, "no objects" if math.isnan(ap) else f"{ap:.3f}") for name, ap in rows]
    others = ", ".join(f"{name} {ap:.3f}" for name, ap in coco.items() if not math.isnan(ap))
    return f"{table([('class', 'AP@0.5'), *cells], right=(1,))}\nCOCO: {others}"
