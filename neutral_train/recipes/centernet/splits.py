"""Which images are for training, and which for scoring. None may be both."""

import re
import zlib
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import replace
from pathlib import Path

from PIL.Image import Image

from neutral_train.errors import DataError
from neutral_train.recipes.centernet.annotations import (
    Annotation,
    Folder,
    ProblemLog,
    key_parts,
)
from neutral_train.recipes.centernet.boxes import DetectionData, LabelledImage
from neutral_train.recipes.holdout import fingerprint
from neutral_train.recipes.images import clean_name
from neutral_train.utils.checks import BadArgument, check_choice

ALL = "all"
AGAIN = ", again"  # Ends the name of a training split that is scored on purpose.
_SPELLINGS = {
    **{name: name for name in ("train", "trainval", "val", "test")},
    "training": "train",
    "valid": "val",
    "validation": "val",
    "testing": "test",
}
_USUAL_PAIRS = (("trainval", "test"), ("train", "val"), ("train", "test"))
Splits = dict[str, list[Path]]


def _split_named(text: str) -> str | None:
    words = {_SPELLINGS.get(word) for word in re.findall(r"[^\W\d_]+", text.lower())} - {None}
    return "trainval" if words == {"train", "val"} else words.pop() if len(words) == 1 else None


def splits_in_path(path: Path, is_of_many: bool = False) -> set[str]:
    """The deepest folder that names a split counts, or the name of a file of many images."""
    parts = path.parts if is_of_many else path.parent.parts
    return set(list(filter(None, map(_split_named, parts)))[-1:])


def find_splits(
    labelled: Mapping[Path, list[Annotation]], folder: Folder, lists: Mapping[Path, str]
) -> Splits:
    """What the labels say comes first, then lists of names, and then the names of folders."""
    root, problems = folder.root, folder.problems
    splits: Splits = defaultdict(list)
    for image, annotations in labelled.items():
        for name in (each.split for each in annotations if each.split):
            splits[_split_named(name) or name].append(image)
    if not (lists or splits):
        lists = {f: _split_named(f.stem) or f.stem for f in _split_files(folder.files, root)}
    for file, name in lists.items():
        with problems.collecting(file.relative_to(root)):
            splits[name] += _listed(file, labelled, root, problems)
    if not any(splits.values()):
        for image, annotations in labelled.items():
            own = (splits_in_path(a.file.relative_to(root), not a.is_own_file) for a in annotations)
            for name in set().union(*own) or splits_in_path(image.relative_to(root)):
                splits[name].append(image)
    return {name: list(dict.fromkeys(images)) for name, images in sorted(splits.items()) if images}


def _split_files(files: Iterable[Path], root: Path) -> list[Path]:
    lists = [file for file in files if file.suffix.lower() == ".txt"]
    main = [file for file in lists if file.parent.name.lower() == "main"]
    # VOC also has a list for each class, such as cat_train.txt. VoTT writes only those.
    whole = [file for file in main if not re.search(r"_(train|val|test)", file.stem)]
    near = (file for file in lists if root in (file.parent, file.parent.parent))
    return whole or main or [file for file in near if file.stem.lower() in _SPELLINGS]


def _listed(
    file: Path, labelled: Mapping[Path, list[Annotation]], root: Path, problems: ProblemLog
) -> list[Path]:
    # With several years of VOC under one root, a list speaks of its own year.
    home = next(
        (folder for folder in file.parents if any(p.is_relative_to(folder) for p in labelled)), root
    )
    by_ending = defaultdict(list)
    for image, sources in labelled.items():
        if image.is_relative_to(home):
            names = [image, *(each.file.with_suffix("") for each in sources if each.is_own_file)]
            for ending in {e for name in names for e in _endings(str(name.relative_to(root)))}:
                by_ending[ending].append(image)
    images = []
    for line in filter(None, map(clean_name, file.read_bytes().decode("utf-8-sig").splitlines())):
        # A class's list has a second column, which says whether the image shows the class.
        entries = (line.removesuffix(".xml"), re.sub(r"\s+(-?1|0)$", "", line))
        found = next((by_ending[e] for n in entries for e in _endings(n) if e in by_ending), [])
        if not found:
            what = "Listed for a split, but there is no such labelled image"
            problems.note(what, f"{file.relative_to(root)}: {line}")
        images += found
    return images


def _endings(path: str) -> list[tuple[str, ...]]:
    """The longest first."""
    parts = key_parts(path)
    return [tuple(parts[start:]) for start in range(len(parts))]


def choose_splits(
    splits: Splits,
    everything: list[Path],
    train: str | None,
    val: str | None,
    hold_out: Callable[[list[Path]], set[Path]],
) -> Splits:
    """Return the two splits to use under their names, the one to train on first."""
    known = {**splits, ALL: everything}
    train, val = (
        None if name is None else check_choice(key, _SPELLINGS.get(name, name), known)
        for key, name in (("train", train), ("val", val))
    )
    if val is None and all(len(images) == len(everything) for images in splits.values()):
        splits = {}  # A name such as "blood-test.json" that divides nothing.
    for first, second in _USUAL_PAIRS:
        if {first, second} <= splits.keys() and train in (None, first) and val in (None, second):
            return {first: splits[first], second: splits[second]}
    train = train or next((name for name in ("train", "trainval") if name in splits), None)
    if train is None:
        val = val or next((name for name in ("val", "test") if name in splits), None)
        apart = {image for name in ("val", "test") for image in splits.get(name, ())}
        apart.update(known[val] if val else ())
        rest = [image for image in everything if image not in apart]
        train, known["the rest"] = "the rest" if apart else ALL, rest
    apart_from_it = (
        n for n in ("val", "test") if n in splits and set(splits[n]).isdisjoint(known[train])
    )
    if (val := val or next(apart_from_it, None)) is not None:
        return {train: known[train], val + AGAIN if val == train else val: known[val]}
    if not known[train]:
        raise BadArgument("no labelled image is left to train on.", "root")
    held = hold_out(known[train])
    return {train: sorted(set(known[train]) - held), "held out": sorted(held)}


def held_out_by_count(paths: list[Path], holdout: float) -> set[Path]:
    """The split of runs whose checkpoints lack the mark `SplitByName`."""
    order = sorted(paths, key=lambda path: zlib.crc32(path.name.encode(errors="replace")))
    return set(order[: min(round(len(order) * holdout), len(order) - 1)])


def fingerprints(images: Iterable[LabelledImage]) -> set[int]:
    """Generated images have none."""
    return {fingerprint(image.source) for image in images if not isinstance(image.source, Image)}


def without_training_images(data: DetectionData, trained_on: Collection[int]) -> DetectionData:
    """Only naming one split as both `data.train` and `data.val` scores on training images."""
    name = data.split_names[1]
    if name.endswith(AGAIN):
        return data
    new, leaked = [], []
    for image in data.val:
        if any(each in trained_on for each in fingerprints([image])):
            leaked.append(str(image.source))
        else:
            new.append(image)
    if not leaked:
        return data
    if not new:
        raise DataError(
            f"Every image of {name!r} is also a training image, or a copy of one, so a score would "
            "be too high. Choose others with data.val. To score on training images on purpose, "
            "give data.train and data.val the same name, such as all."
        )
    notes = {**data.notes, "Left out of the score, as it or a copy is a training image": leaked}
    return replace(data, val=new, notes=notes)
