"""Finds the image that an annotation belongs to."""

import re
from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path

from neutral_train.errors import DataError
from neutral_train.recipes.centernet.annotations import (
    Annotation,
    ProblemLog,
    key_parts,
    shared_ending,
)
from neutral_train.recipes.centernet.splits import splits_in_path
from neutral_train.recipes.images import SUFFIXES
from neutral_train.utils.checks import listing

_MASK_FOLDERS = re.compile(
    r"segmentation(class|object)|masks|trimaps|(panoptic|stuff)_.*"
    r"|(annotations|segmentationclass|segmentationobject)(visualization|png)"
)
_FEW = 20  # Namesakes that are worth ranking one by one.


def _is_among_masks(path: Path) -> bool:
    return any(_MASK_FOLDERS.fullmatch(part.lower()) for part in path.parent.parts)


class ImageIndex:
    def __init__(self, files: Iterable[Path], root: Path) -> None:
        self._root = root
        paths = [file.relative_to(root) for file in files if file.suffix.lower() in SUFFIXES]
        self.photos = [root / path for path in paths if not _is_among_masks(path)]
        self._by_stem: dict[str, list[Path]] = defaultdict(list)
        self._by_folder: dict[tuple[str, str], list[Path]] = defaultdict(list)  # And by stem.
        for path in paths:
            *folders, stem = key_parts(str(path))
            self._by_stem[stem].append(path)
            for folder in set(folders):
                self._by_folder[folder, stem].append(path)
        self._folders = {folder for folder, _ in self._by_folder}

    def find(self, annotation: Annotation, problems: ProblemLog) -> Path:
        """Only files under the root are found, whatever path the annotation gives."""
        file, stated = annotation.file.relative_to(self._root), key_parts(annotation.image_name)
        # The file's own name comes first: files get renamed, and their text does not.
        names = [file.stem] * annotation.is_own_file + [annotation.image_name]
        stem = next((s for name in names if (s := key_parts(name)[-1]) in self._by_stem), None)
        if stem is None:
            tried = " or ".join(map(repr, dict.fromkeys(filter(None, names))))
            raise DataError(f"there is no image named {tried}." if tried else "names no image.")
        if stated[-1] not in ("", stem):
            problems.note("Its <filename> is another's, so its own name counts", annotation.place)
        found = self._likeliest(stem, file, annotation)
        if (
            not annotation.is_own_file
            and len(stated) > 1
            and stated[-2] not in key_parts(str(found))
        ):
            if stated[-2] in self._folders:
                raise DataError(f"there is no such image, only a namesake: {found}.")
            problems.note(
                "Found in another folder than the stated one", f"{annotation.place}: {found}"
            )
        return self._root / found

    def _likeliest(self, stem: str, file: Path, annotation: Annotation) -> Path:
        candidates, stated = self._by_stem[stem], annotation.image_name
        if len(candidates) > _FEW:  # The frames of many videos: go by the rarest folder.
            folders = [*key_parts(stated)[:-1], *key_parts(str(file))[:-1]]
            groups = (self._by_folder.get((folder, stem)) for folder in folders)
            candidates = min(filter(None, groups), key=len, default=candidates)
        if len(candidates) == 1:
            return candidates[0]
        ranks = {path: _likelihood(path, file, annotation) for path in candidates}
        highest = max(ranks.values())
        best = [path for path in candidates if ranks[path] == highest]
        if len(best) > 1:
            names = listing([str(path) for path in best])
            raise DataError(f"may belong to any of {names}. Rename or remove all but one.")
        return best[0]


def _likelihood(image: Path, file: Path, annotation: Annotation) -> tuple[int, ...]:
    stated = annotation.image_name
    return (
        max(1, shared_ending(stated, str(image))),  # Above 1, the stated folders match too.
        image.parent == file.parent,
        not _is_among_masks(image),
        len(splits_in_path(file, not annotation.is_own_file) & splits_in_path(image)),
        stated.lower().endswith(image.suffix.lower()),
        len(set(file.parent.parts) & set(image.parent.parts)),
        image.stem == file.stem or stated.endswith(image.name),
        image.parent.name.lower() in ("jpegimages", "images"),
    )
