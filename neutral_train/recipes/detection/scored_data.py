"""Finds the images on which to score a saved detector."""

from dataclasses import replace
from pathlib import Path

from neutral_train.config.yaml_file import Document, read_document
from neutral_train.errors import UsageError
from neutral_train.recipes.config import Config
from neutral_train.recipes.detection import settings
from neutral_train.recipes.detection.boxes import DetectionData
from neutral_train.recipes.detection.saved import Saved
from neutral_train.recipes.detection.seen import fingerprints, without_seen
from neutral_train.recipes.holdout import fingerprint
from neutral_train.recipes.images import SUFFIXES, files_under

_INPUT_KEYS = ("size", "batch_size")


def scored_data(saved: Saved) -> DetectionData:
    """Its `val` is the run's held-out images, or those of the folder that the user names."""
    config, data = saved.config, saved.config.values["data"]
    trained_on = set(map(int, saved.record.get("trained_on", ())))
    root = config.section("data").get("root")
    if root is not None and _is_recorded_root(root, saved):
        trained_on, is_own = _trained_on_in_recorded_root(saved), True
    elif root is not None:
        is_own = _holds_most_of(root, trained_on)
    elif trained_on:
        root = data["root"] = _root_in_config(saved.path)
        if not (is_own := root is not None and _holds_most_of(root, trained_on)):
            raise UsageError(
                f"The images that {saved.path} was trained with cannot be found through a "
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
        data["classes"] = saved.detector.classes  # Labels are matched by name.
    found = settings.read_data(config, saved.split_by_name or not is_own)
    if not found.val:
        found = replace(found, val=found.train, split_names=found.split_names[:1] * 2)
    return without_seen(found, trained_on)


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
    images = (p for p in files_under(folder) if p.suffix.lower() in SUFFIXES and p.is_file())
    return 2 * len(trained_on.intersection(map(fingerprint, images))) > len(trained_on)


def _is_recorded_root(root: object, saved: Saved) -> bool:
    """A record of version 1 knows its data by the path."""
    recorded = saved.record.get("data", {}).get("root")
    return bool(recorded) and Path(str(root)).expanduser().resolve() == Path(recorded).resolve()


def _trained_on_in_recorded_root(saved: Saved) -> set[int]:
    """Split the folder as the run did, whichever split is to be scored now."""
    own = {key: saved.record["data"].get(key) for key in ("train", "val", "holdout")}
    data = {**saved.config.values["data"], **own, "classes": saved.detector.classes}
    config = Config(Document(str(saved.path), {"data": data}))
    return fingerprints(settings.read_data(config, saved.split_by_name).train)
