"""Which images are for training, and which for scoring."""

import re
import zlib
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

from neutral_train._checks import BadArgument, check_choice
from neutral_train.recipes._detection.annotations import Findings, clean_name, decode, read_bytes
from neutral_train.recipes._images import SUFFIXES

ALL = "all"
_SPELLINGS = {
    **{name: name for name in ("train", "trainval", "val", "test")},
    "training": "train",
    "valid": "val",
    "validation": "val",
    "testing": "test",
}
_USUAL_PAIRS = (("trainval", "test"), ("train", "val"), ("train", "test"))
Splits = dict[str, list[Path]]


def splits_in_path(path: Path) -> set[str]:
    """Look at the folders, and at the name of a file that covers many images."""
    parts = path.parts if path.suffix.lower() == ".json" else path.parent.parts
    words = re.findall(r"[^\W\d_]+", " ".join(parts).lower())
    return {_SPELLINGS[word] for word in words if word in _SPELLINGS}


def find_splits(
    labelled: Mapping[Path, list[Path]], files: Sequence[Path], root: Path, findings: Findings
) -> Splits:
    """`labelled` maps each image to the files that annotate it."""
    splits: Splits = defaultdict(list)
    for file in _split_files(files, root):
        with findings.reading(file.relative_to(root)):
            name = _SPELLINGS.get(file.stem.lower(), file.stem)
            splits[name] += _listed(file, labelled, root, findings)
    if not splits:
        for image, sources in labelled.items():
            names = set().union(*(splits_in_path(file.relative_to(root)) for file in sources))
            for name in names or splits_in_path(image.relative_to(root)):
                splits[name].append(image)
    return {name: list(dict.fromkeys(images)) for name, images in sorted(splits.items()) if images}


def _split_files(files: Iterable[Path], root: Path) -> list[Path]:
    lists = [file for file in files if file.suffix.lower() == ".txt"]
    # VOC also has a list for each class, such as cat_train.txt, and lists for other tasks.
    main = [
        file
        for file in lists
        if file.parent.name.lower() == "main" and not re.search(r"_(train|val|test)", file.stem)
    ]
    near = (file for file in lists if root in (file.parent, file.parent.parent))
    return main or [file for file in near if file.stem.lower() in _SPELLINGS]


def _listed(
    file: Path, labelled: Mapping[Path, list[Path]], root: Path, findings: Findings
) -> list[Path]:
    # With several years of VOC under one root, a list speaks of its own year.
    home = next(
        (folder for folder in file.parents if any(p.is_relative_to(folder) for p in labelled)), root
    )
    by_name = defaultdict(list)
    for image, sources in labelled.items():
        if image.is_relative_to(home):
            stems = {image.stem, *(each.stem for each in sources if each.suffix.lower() == ".xml")}
            for stem in {clean_name(stem).casefold() for stem in stems}:
                by_name[stem].append(image)
    images = []
    for line in filter(None, map(clean_name, decode(read_bytes(file)).splitlines())):
        entry = Path(line.replace("\\", "/"))
        stem = entry.stem if entry.suffix.lower() in {*SUFFIXES, ".xml"} else entry.name
        found = by_name.get(stem.casefold(), [])
        found = [image for image in found if image.parent.name == entry.parent.name] or found
        if not found:
            what = "Listed for a split, but there is no such labelled image"
            findings.note(what, f"{file.relative_to(root)}: {line}")
        images += found
    return images


def choose(
    splits: Splits, everything: list[Path], train: str | None, val: str | None, holdout: float
) -> Splits:
    """Return the two splits to use under their names, the one to train on first."""
    known = {**splits, ALL: everything}
    train, val = (
        None if name is None else check_choice(key, _SPELLINGS.get(name, name), known)
        for key, name in (("train", train), ("val", val))
    )
    for first, second in _USUAL_PAIRS:
        if {first, second} <= splits.keys() and train in (None, first) and val in (None, second):
            return {first: splits[first], second: splits[second]}
    train = train or next((name for name in ("train", "trainval") if name in splits), None)
    if train is None:
        val = val or next((name for name in ("val", "test") if name in splits), None)
        apart = {image for name in ("val", "test", val) for image in known.get(name or "", ())}
        rest = [image for image in everything if image not in apart]
        train, known["the rest"] = "the rest" if apart else ALL, rest
    if val is not None:
        return {train: known[train], f"{val}, again" if val == train else val: known[val]}
    # By name, so that an image stays on its side when others are added.
    order = sorted(known[train], key=lambda path: zlib.crc32(path.name.encode(errors="replace")))
    count = min(round(len(order) * holdout), len(order) - 1)
    if count < 0:
        raise BadArgument("no labelled image is left to train on.", "root")
    return {train: sorted(order[count:]), "held out": sorted(order[:count])}
