"""Folders of images, one subfolder for each class."""

import logging
from pathlib import Path

from neutral_train.errors import DataError
from neutral_train.recipes.classification.image_files import (
    HELD_OUT_NAMES,
    TRAIN_NAMES,
    ImageSettings,
    Listing,
    Sample,
)
from neutral_train.recipes.images import SUFFIXES, clean_name, files_under, visible_in
from neutral_train.utils.checks import listing

_log = logging.getLogger("neutral_train")

_UNREADABLE_IMAGES = (".avif", ".dcm", ".dng", ".heic", ".heif", ".jp2", ".jxl", ".svg")


def list_folder(settings: ImageSettings) -> Listing:
    """Read `root/CLASS/*`, or `root/train/CLASS/*` with `root/val/CLASS/*`."""
    folders = {path.name.lower(): path for path in _subfolders(Path(settings.root))}
    if settings.classes and folders and folders.keys() <= {*HELD_OUT_NAMES} - {*settings.classes}:
        return Listing([], [], {name: _samples_in(each) for name, each in folders.items()})
    train_folder, others = _find_splits(Path(settings.root), folders)
    train = _samples_in(train_folder)
    classes = sorted({each.class_name for each in train})
    if len(classes) < (1 if settings.classes else 2):
        raise DataError(
            f"{train_folder} needs a subfolder of images for each class, and at least two. "
            f"Found: {listing(classes) or 'none'}."
        )
    return Listing(classes, train, {name: _samples_in(each) for name, each in others.items()})


def _samples_in(folder: Path) -> list[Sample]:
    return [
        Sample(path, name, Path(*path.relative_to(folder).parts[1:]))
        for name, paths in _list_classes(folder).items()
        for path in paths
    ]


def _subfolders(folder: Path) -> list[Path]:
    return [path for path in visible_in(folder) if path.is_dir()]


def _find_splits(root: Path, folders: dict[str, Path]) -> tuple[Path, dict[str, Path]]:
    train = next((folders[name] for name in TRAIN_NAMES if name in folders), None)
    if train is None or not _subfolders(train):  # "train" may also be a class, beside "car".
        _refuse_splits_among_classes(root, folders)
        return root, {}
    return train, {
        n: folders[n] for n in HELD_OUT_NAMES if n in folders and _subfolders(folders[n])
    }


def _refuse_splits_among_classes(root: Path, folders: dict[str, Path]) -> None:
    splits = [folders[name] for name in (*TRAIN_NAMES, *HELD_OUT_NAMES) if name in folders]
    holds_classes = (each.name.lower() in folders for s in splits for each in _subfolders(s))
    if len(splits) > 1 or any(holds_classes):
        raise DataError(
            f"In {root}, {listing([each.name for each in splits])} would be taken for a class. "
            "The layout is either CLASS/IMAGE, or train/CLASS/IMAGE with val/CLASS/IMAGE. Move "
            "the images into one of those, or rename a class that is really called so."
        )


def _list_classes(folder: Path) -> dict[str, list[Path]]:
    by_class, passed_over = dict[str, list[Path]](), []
    for class_folder in _subfolders(folder):
        files = list(files_under(class_folder))
        passed_over += [path for path in files if path.suffix.lower() not in SUFFIXES]
        if images := [path for path in files if path.suffix.lower() in SUFFIXES]:
            by_class.setdefault(clean_name(class_folder.name), []).extend(images)
        elif other := [path for path in files if path.suffix.lower() in _UNREADABLE_IMAGES]:
            raise DataError(
                f"The class in {class_folder} would be lost: {other[0].suffix} images are not "
                "read. Convert them to JPEG or PNG."
            )
        else:
            passed_over.append(class_folder)
    passed_over += [path for path in visible_in(folder) if path.suffix.lower() in SUFFIXES]
    if passed_over:
        names = listing([str(path.relative_to(folder)) for path in passed_over])
        _log.warning("Not used, as no image in a class folder of %s: %s.", folder, names)
    return dict(sorted(by_class.items()))
