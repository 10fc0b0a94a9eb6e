"""Scores a saved detector on a folder of labelled images."""

import math
from dataclasses import replace
from pathlib import Path

from neutral_train.config.yaml_file import Document, read_document
from neutral_train.errors import DataError, UsageError
from neutral_train.recipes.centernet import metrics, settings
from neutral_train.recipes.centernet.boxes import DetectionData
from neutral_train.recipes.centernet.checkpoint import LoadedDetector
from neutral_train.recipes.centernet.report import note_lines, write_json
from neutral_train.recipes.centernet.splits import fingerprints, without_training_images
from neutral_train.recipes.centernet.validation import score_table
from neutral_train.recipes.config import Config
from neutral_train.recipes.holdout import fingerprint
from neutral_train.recipes.images import images_under
from neutral_train.utils.checks import listing
from neutral_train.utils.nested import map_leaves
from neutral_train.utils.text import printable

_INPUT_KEYS = ("size", "batch_size")


def score(loaded: LoadedDetector, json_path: Path | None) -> None:
    detector, classes = loaded.detector, loaded.detector.classes
    data = evaluation_data(loaded)
    split, images = data.split_names[1], data.val
    print(printable(f"{loaded.path} on {len(images)} images ({split}). {data.origin}"))
    for line in note_lines(data):
        print(line)
    if data.classes != classes or not any(len(image.boxes) for image in images):
        raise DataError(
            f"{split!r} has no box of the model's classes ({listing(classes)}). Choose the images "
            "with data.root=DIR, and data.val=SPLIT or data.val=all."
        )
    found = detector.detect_all(images, detector.inputs.batch_size)
    precisions = metrics.voc_average_precisions(images, found, len(classes))
    by_class, mean = dict(zip(classes, precisions, strict=True)), metrics.nanmean(precisions)
    print(score_table(by_class, mean))
    coco = metrics.coco_average_precisions(images, found, len(classes))
    print("COCO:", ", ".join(f"{name} {ap:.3f}" for name, ap in coco.items() if not math.isnan(ap)))
    if json_path is not None:
        about = {"checkpoint": str(loaded.path), "split": split, "images": len(images)}
        scores = {"mAP": mean, "AP": by_class, "coco": coco}
        write_json(json_path, about | map_leaves(lambda ap: None if math.isnan(ap) else ap, scores))


def evaluation_data(loaded: LoadedDetector) -> DetectionData:
    """Its `val` is the run's held-out images, or those of the folder that the user names."""
    config, data = loaded.config, loaded.config.values["data"]
    trained_on = set(map(int, loaded.record.get("trained_on", ())))
    root = config.section("data").get("root")
    if root is not None and _is_recorded_root(root, loaded):
        trained_on, is_own = _trained_on_in_recorded_root(loaded), True
    elif root is not None:
        is_own = _holds_most_of(root, trained_on)
    elif trained_on:
        root = data["root"] = _root_in_config(loaded.path)
        if not (is_own := root is not None and _holds_most_of(root, trained_on)):
            raise UsageError(
                f"The images that {loaded.path} was trained with cannot be found through a "
                "config.yaml beside it. Give their folder, or another, as data.root=DIR."
            )
    else:
        is_own = True  # Generated shapes.
    if not is_own:  # How the run's own folder was read and split says nothing of another.
        for key in data.keys() - _INPUT_KEYS:
            if not config.is_overridden("data", key) and not config.is_overridden("data"):
                del data[key]
        data.setdefault("holdout", 0)
    if root is not None:
        data["classes"] = loaded.detector.classes  # Labels are matched by name.
    found = settings.read_data(config, loaded.split_by_name or not is_own)
    if not found.val:
        found = replace(found, val=found.train, split_names=found.split_names[:1] * 2)
    return without_training_images(found, trained_on)


def _root_in_config(checkpoint: Path) -> str | None:
    """A checkpoint lies in its run's folder, or one folder below."""
    for folder in checkpoint.resolve().parents[:2]:
        if (folder / "config.yaml").is_file():
            data = read_document(folder / "config.yaml").data.get("data")
            return str(data["root"]) if isinstance(data, dict) and "root" in data else None
    return None


def _holds_most_of(root: object, trained_on: set[int]) -> bool:
    """It is still the run's own data after it has been moved, or added to."""
    folder = Path(str(root)).expanduser()
    if not trained_on or not folder.is_dir():
        return False
    images = filter(Path.is_file, images_under(folder))
    return 2 * len(trained_on.intersection(map(fingerprint, images))) > len(trained_on)


def _is_recorded_root(root: object, loaded: LoadedDetector) -> bool:
    """A record of version 1 knows its data by the path."""
    recorded = loaded.record.get("data", {}).get("root")
    return bool(recorded) and Path(str(root)).expanduser().resolve() == Path(recorded).resolve()


def _trained_on_in_recorded_root(loaded: LoadedDetector) -> set[int]:
    """Split the folder as the run did, whichever split is to be scored now."""
    own = {key: loaded.record["data"].get(key) for key in ("train", "val", "holdout")}
    data = {**loaded.config.values["data"], **own, "classes": loaded.detector.classes}
    config = Config(Document(str(loaded.path), {"data": data}))
    return fingerprints(settings.read_data(config, loaded.split_by_name).train)
