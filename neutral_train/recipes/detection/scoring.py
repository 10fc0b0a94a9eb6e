"""Scores a saved detector on a folder of labelled images."""

import math
from collections.abc import Mapping
from pathlib import Path

from neutral_train.errors import DataError
from neutral_train.recipes.detection import metrics, settings
from neutral_train.recipes.detection.report import note_lines
from neutral_train.recipes.detection.results import write_json
from neutral_train.recipes.detection.saved import Saved
from neutral_train.recipes.detection.scored_data import scored_data
from neutral_train.recipes.detection.validation import score_table
from neutral_train.utils.checks import listing
from neutral_train.utils.text import printable


def score(saved: Saved, json_path: Path | None) -> None:
    detector, config, classes = saved.detector, saved.config, saved.detector.classes
    data = scored_data(saved)
    split, images = data.split_names[1], data.val
    print(printable(f"{saved.path} on {len(images)} images ({split}). {data.origin}"))
    for line in note_lines(data):
        print(line)
    if data.classes != classes or not any(len(image.boxes) for image in images):
        raise DataError(
            f"{split!r} has no box of the model's classes ({listing(classes)}). Choose the images "
            "with data.root=DIR, and data.val=SPLIT or data.val=all."
        )
    found = detector.detect_all(images, settings.read_input_settings(config).batch_size)
    precisions = metrics.voc_precisions(images, found, len(classes))
    by_class, mean = dict(zip(classes, precisions, strict=True)), metrics.mean_of_known(precisions)
    print(score_table(by_class, mean))
    coco = metrics.coco_precisions(images, found, len(classes))
    print("COCO:", ", ".join(f"{name} {ap:.3f}" for name, ap in coco.items() if not math.isnan(ap)))
    if json_path is not None:
        about = {"checkpoint": str(saved.path), "split": split, "images": len(images)}
        scores = {**_plain({"mAP": mean}), "AP": _plain(by_class), "coco": _plain(coco)}
        write_json(json_path, {**about, **scores})


def _plain(scores: Mapping[str, float]) -> dict[str, float | None]:
    return {name: None if math.isnan(value) else value for name, value in scores.items()}
