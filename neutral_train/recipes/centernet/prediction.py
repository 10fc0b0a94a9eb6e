"""Runs a saved detector over image files."""

import math
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from neutral_train.errors import DataError, UsageError
from neutral_train.recipes.centernet.boxes import Detections
from neutral_train.recipes.centernet.checkpoint import LoadedDetector
from neutral_train.recipes.centernet.drawing import draw_boxes
from neutral_train.recipes.centernet.report import write_json
from neutral_train.recipes.centernet.settings import ModelSettings
from neutral_train.recipes.images import DRAWING_SUFFIX, images_under, open_upright
from neutral_train.utils.checks import listing
from neutral_train.utils.files import writing
from neutral_train.utils.text import printable


def list_images(names: Sequence[str]) -> dict[Path, Path]:
    """Map each image to the name of its drawing. Subfolders are kept, and no name repeats."""
    if not names:
        raise UsageError("Name the images, or a folder of them, after the checkpoint.")
    images: dict[Path, Path] = {}
    uses: Counter[str] = Counter()
    for given in (Path(name).expanduser() for name in names):
        found = images_under(given) if given.is_dir() else [given] if given.is_file() else []
        if not found:
            raise DataError(f"There is no image {'in' if given.is_dir() else 'at'} {given}.")
        for path in found:
            stem = str(path.relative_to(given if given.is_dir() else given.parent).with_suffix(""))
            while uses[stem.casefold()]:
                uses[stem.casefold()] += 1
                stem += f"-{uses[stem.casefold()]}"
            uses[stem.casefold()] = 1
            images.setdefault(path, Path(stem + DRAWING_SUFFIX))
    return images


def predict(
    loaded: LoadedDetector, images: dict[Path, Path], output: Path, threshold: float, draws: bool
) -> None:
    """An unreadable image raises only after the others' results are written."""
    detector, json_path = loaded.detector, output / "predictions.json"
    # The default top_k is meant for scoring, and must not drop objects from a crowded image.
    is_capped = loaded.config.is_overridden("model", "top_k") or not threshold
    is_capped |= detector.settings.top_k != ModelSettings.top_k
    entries, errors = [], []
    with writing(json_path):
        json_path.touch()  # Better to fail now than after the last image.
    for path, drawing in images.items():
        try:
            image = open_upright(path)
        except DataError as error:
            errors.append(printable(str(error)))
            continue
        [found] = detector.detect([image], math.inf if is_capped else threshold)
        found = found.select(found.scores >= threshold)
        entry = {"file": str(path), "width": image.width, "height": image.height}
        if draws:
            with writing(output / drawing):
                draw_boxes(image, found, detector.classes).save(output / drawing, quality=92)
            entry["drawing"] = drawing.as_posix()
        entries.append({**entry, "objects": _objects(found, loaded)})
    about = {"checkpoint": str(loaded.path), "classes": detector.classes, "threshold": threshold}
    write_json(json_path, {**about, "images": entries})
    _print_summary(entries, json_path, draws)
    if errors:
        raise DataError(
            "\n  ".join([f"{len(errors)} of {len(images)} images were left out.", *errors])
        )


def _objects(found: Detections, loaded: LoadedDetector) -> list[dict[str, Any]]:
    objects = []
    for box, score, label in zip(*found, strict=True):
        name = loaded.detector.classes[label]
        ids = {"category_id": loaded.category_ids[name]} if name in loaded.category_ids else {}
        objects.append(
            {"class": name, **ids, "score": round(score, 5), "box": box.round(2).tolist()}
        )
    return objects


def _print_summary(entries: Sequence[dict[str, Any]], json_path: Path, draws: bool) -> None:
    counts = Counter(each["class"] for entry in entries for each in entry["objects"])
    names = [f"{count} {name}" for name, count in counts.most_common()]
    found = listing(names, 10) or "nothing. Try a lower --threshold"
    print(printable(f"Found in {len(entries)} images: {found}."))
    print(printable(f"The boxes are in {json_path}{', and the drawings beside it' * draws}."))
