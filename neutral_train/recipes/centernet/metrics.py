"""Average precision, by Pascal VOC's rule and by COCO's."""

import math
from collections.abc import Sequence
from contextlib import redirect_stdout
from typing import Any

import numpy as np

from neutral_train.recipes.centernet.boxes import Array, Detections, LabelledImage, iou
from neutral_train.utils.imports import require

_COCO_NAMES = ("AP", "AP50", "AP75", "AP_small", "AP_medium", "AP_large")
_LAST_PIXEL = np.array([0, 0, 1, 1])  # VOC counts both edges of a box as inside it.


def voc_average_precisions(
    images: Sequence[LabelledImage], found: Sequence[Detections], num_classes: int
) -> list[float]:
    """Return each class's AP at an overlap of 0.5, over all recalls. NaN if it has no object."""
    scores, labels, hits, counts = [], [], [], np.zeros(num_classes)
    for image, detections in zip(images, found, strict=True):
        is_ignored = image.difficult | image.crowd
        counts += np.bincount(image.labels[~is_ignored], minlength=num_classes)
        for index, is_hit in _match(image, detections, is_ignored).items():
            scores.append(detections.scores[index])
            labels.append(detections.labels[index])
            hits.append(is_hit)
    order = np.argsort(-np.array(scores), kind="stable")
    ranked, ranked_labels = np.array(hits, bool)[order], np.array(labels)[order]
    return [_average_precision(ranked[ranked_labels == n], counts[n]) for n in range(num_classes)]


def _match(image: LabelledImage, found: Detections, is_ignored: Array) -> dict[int, bool]:
    """Say whether each detection is a hit. One of an ignored object is left out."""
    overlaps = iou(found.boxes + _LAST_PIXEL, image.boxes + _LAST_PIXEL)
    overlaps *= found.labels[:, None] == image.labels
    verdicts, taken = {}, set()
    for index in np.argsort(-found.scores, kind="stable").tolist():
        if overlaps[index].max(initial=0) < 0.5:
            verdicts[index] = False
        elif not is_ignored[nearest := int(overlaps[index].argmax())]:
            verdicts[index] = nearest not in taken
            taken.add(nearest)
    return verdicts


def _average_precision(hits: Array, num_objects: float) -> float:
    precisions = hits.cumsum() / np.arange(1, len(hits) + 1)
    best_from_here = np.maximum.accumulate(precisions[::-1])[::-1]
    return float(best_from_here[hits].sum() / num_objects) if num_objects else math.nan


def nanmean(precisions: Sequence[float]) -> float:
    known = [value for value in precisions if not math.isnan(value)]
    return sum(known) / len(known) if known else math.nan


def coco_average_precisions(
    images: Sequence[LabelledImage], found: Sequence[Detections], num_classes: int
) -> dict[str, float]:
    """Return COCO's six APs, from pycocotools. NaN for a size that no object has."""
    scoring = require("pycocotools.cocoeval", "recipes", "COCO's metric")
    truths: list[dict[str, Any]] = []
    guesses: list[dict[str, Any]] = []
    for n, (image, detections) in enumerate(zip(images, found, strict=True)):
        for box, label, area, crowd in zip(
            image.boxes, image.labels, image.areas, image.crowd, strict=True
        ):
            truths.append(_entry(n, box, label) | {"area": area, "iscrowd": int(crowd)})
        for box, score, label in zip(*detections, strict=True):
            guesses.append(_entry(n, box, label) | {"score": score})
    with redirect_stdout(None):
        sets = (_coco_set(entries, len(images), num_classes) for entries in (truths, guesses))
        evaluation = scoring.COCOeval(*sets, "bbox")
        evaluation.evaluate()
        evaluation.accumulate()
        evaluation.summarize()
    values = (float(value) if value >= 0 else math.nan for value in evaluation.stats)
    return dict(zip(_COCO_NAMES, values, strict=False))


def _entry(image: int, box: Array, label: int) -> dict[str, Any]:
    left, top, right, bottom = box.tolist()
    bbox = [left, top, right - left, bottom - top]
    return {"image_id": image, "category_id": int(label), "bbox": bbox, "area": bbox[2] * bbox[3]}


def _coco_set(entries: list[dict[str, Any]], num_images: int, num_classes: int) -> Any:
    coco = require("pycocotools.coco", "recipes", "COCO's metric").COCO()
    coco.dataset = {
        "images": [{"id": n} for n in range(num_images)],
        "categories": [{"id": n} for n in range(num_classes)],
        # From 1, because pycocotools reads a match with the id 0 as no match.
        "annotations": [entry | {"id": n} for n, entry in enumerate(entries, 1)],
    }
    coco.createIndex()
    return coco
