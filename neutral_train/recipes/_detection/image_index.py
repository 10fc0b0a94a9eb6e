"""Finds the image that an annotation belongs to."""

import os
from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path, PurePosixPath

from neutral_train._checks import listing
from neutral_train.errors import DataError
from neutral_train.recipes._detection.annotations import Annotation, Findings, clean_name
from neutral_train.recipes._detection.splits import splits_in_path
from neutral_train.recipes._images import SUFFIXES

_MASK_FOLDERS = {"segmentationclass", "segmentationobject", "masks"}


def _folded(name: str) -> str:
    return clean_name(name).casefold()


def stem_of(name: str) -> str:
    """Drop the folders and an image's suffix. Any other dot is part of the name."""
    path = PurePosixPath(name.replace("\\", "/"))
    return path.stem if path.suffix.lower() in SUFFIXES else path.name


class ImageIndex:
    def __init__(self, files: Iterable[Path], root: Path) -> None:
        self._root = root
        self.paths = [
            file
            for file in files
            if file.suffix.lower() in SUFFIXES
            and not _MASK_FOLDERS & set(map(str.lower, file.relative_to(root).parts))
        ]
        self._by_stem: dict[str, list[Path]] = defaultdict(list)
        for path in self.paths:
            self._by_stem[_folded(path.stem)].append(path)

    def find(self, annotation: Annotation, findings: Findings) -> Path:
        """Only files under the root are found, whatever path the annotation gives."""
        stems = [stem_of(annotation.image_name)]
        if annotation.file.suffix.lower() == ".xml":  # Files get renamed, and their text does not.
            stems.insert(0, stem_of(annotation.file.stem))
        stem = next((stem for stem in stems if _folded(stem) in self._by_stem), None)
        if stem is None:
            names = " or ".join(map(repr, dict.fromkeys(filter(None, stems))))
            raise DataError(f"there is no image named {names}." if names else "names no image.")
        if stems[-1] and _folded(stems[-1]) != _folded(stem):
            findings.note("Its <filename> is another's, so its own name counts", annotation.place)
        candidates = self._by_stem[_folded(stem)]
        if len(candidates) == 1:
            return candidates[0]
        ranks = {path: self._likelihood(path, stem, annotation) for path in candidates}
        highest = max(ranks.values())
        best = [path for path in candidates if ranks[path] == highest]
        if len(best) > 1:
            names = listing([str(path.relative_to(self._root)) for path in best])
            raise DataError(f"may belong to any of {names}. Rename or remove all but one.")
        return best[0]

    def _likelihood(self, path: Path, stem: str, annotation: Annotation) -> tuple[int, ...]:
        image, file = path.relative_to(self._root), annotation.file.relative_to(self._root)
        named = _folded(annotation.image_name).replace("\\", "/").split("/")
        parts = [_folded(part) for part in image.parts]
        same_ending = len(os.path.commonprefix([named[::-1], parts[::-1]]))  # noqa: RUF071
        return (
            same_ending if same_ending > 1 else 0,  # The annotation gave its folder as well.
            len(splits_in_path(file) & splits_in_path(image)),
            len(set(file.parent.parts) & set(image.parent.parts)),
            image.parent == file.parent,
            clean_name(path.stem) == clean_name(stem),
            same_ending,
        )
