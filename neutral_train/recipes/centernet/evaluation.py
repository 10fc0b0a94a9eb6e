"""Scores a saved detector on a folder of labelled images."""

from dataclasses import replace
from pathlib import Path

from neutral_train.config.yaml_file import Document
from neutral_train.errors import DataError
from neutral_train.recipes.centernet import metrics, settings
from neutral_train.recipes.centernet.boxes import DetectionData
from neutral_train.recipes.centernet.detector import Detector
from neutral_train.recipes.centernet.report import note_lines
from neutral_train.recipes.centernet.splits import fingerprints, without_training_images
from neutral_train.recipes.centernet.validation import average_precisions, score_table
from neutral_train.recipes.config import Config
from neutral_train.recipes.own_data import point_at_data, training_fingerprints
from neutral_train.recipes.saved_model import SavedModel
from neutral_train.recipes.task import Scores
from neutral_train.utils.checks import listing
from neutral_train.utils.text import printable


def score(detector: Detector, saved: SavedModel) -> Scores:
    classes = detector.classes
    data = evaluation_data(saved, classes)
    split, images = data.split_names[1], data.val
    print(printable(f"{saved.path} on {len(images)} images ({split}). {data.origin}"))
    for line in note_lines(data):
        print(line)
    if data.classes != classes or not any(len(image.boxes) for image in images):
        raise DataError(
            f"{split!r} has no box of the model's classes ({listing(classes)}). Choose the images "
            "with data.root=DIR, and data.val=SPLIT or data.val=all."
        )
    _, by_class, coco = average_precisions(detector, images)
    values = {"mAP": metrics.nanmean(list(by_class.values())), "AP": by_class, "coco": coco}
    return Scores({"split": split, "images": len(images), **values}, score_table(by_class, coco))


def evaluation_data(saved: SavedModel, classes: list[str]) -> DetectionData:
    """Its `val` is the run's held-out images, or those of the folder that the user names."""
    data, trained_on = saved.config.values["data"], training_fingerprints(saved)
    if is_own := _is_at_recorded_root(saved):
        trained_on = _trained_on_in_recorded_root(saved, classes)
    elif not (is_own := point_at_data(saved, ("size", "batch_size"), bool(trained_on))):
        data.setdefault("holdout", 0)
    if data.get("root") is not None:
        data["classes"] = classes  # Labels are matched by name.
    found = settings.read_data(saved.config, saved.split_by_name or not is_own)
    if not found.val:
        found = replace(found, val=found.train, split_names=found.split_names[:1] * 2)
    return without_training_images(found, trained_on)


def _is_at_recorded_root(saved: SavedModel) -> bool:
    """A record of version 1 knows its data by the path."""
    recorded, root = (
        saved.record.get("data", {}).get("root"),
        saved.config.values["data"].get("root"),
    )
    return bool(recorded) and Path(str(root)).expanduser().resolve() == Path(recorded).resolve()


def _trained_on_in_recorded_root(saved: SavedModel, classes: list[str]) -> set[int]:
    """Split the folder as the run did, whichever split is to be scored now."""
    own = {key: saved.record["data"].get(key) for key in ("train", "val", "holdout")}
    data = {**saved.config.values["data"], **own, "classes": classes}
    config = Config(Document(str(saved.path), {"data": data}))
    return fingerprints(settings.read_data(config, saved.split_by_name).train)
