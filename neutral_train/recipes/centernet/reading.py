"""From a folder of labelled images to the two splits of a run."""

import unicodedata
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from neutral_train.errors import DataError
from neutral_train.recipes.centernet.annotations import Annotation, Folder, ProblemLog
from neutral_train.recipes.centernet.boxes import DetectionData, LabelledImage
from neutral_train.recipes.centernet.cleaning import TURNED, UNDECIDED, clean
from neutral_train.recipes.centernet.formats import no_labels_error, other_layout, read_labels
from neutral_train.recipes.centernet.image_index import ImageIndex
from neutral_train.recipes.centernet.splits import choose_splits, find_splits, held_out_by_count
from neutral_train.recipes.class_lists import check_classes
from neutral_train.recipes.holdout import held_out_by_name
from neutral_train.recipes.images import MOST_DECODED, PackedImage, files_under
from neutral_train.utils.checks import BadArgument, check_bool, check_number, suggestion
from neutral_train.utils.limits import MOST_DETECTED_CLASSES
from neutral_train.utils.text import printable

_MOST_ERRORS_SHOWN = 10


def read_folder(
    kind: str,
    root: str,
    train: str | None = None,
    val: str | None = None,
    holdout: float = 0.2,
    classes: Sequence[str] | None = None,
    background: bool = False,
    skip_bad: bool = False,
    ignore_stated_size: bool = False,
    *,
    by_name: bool = True,
) -> DetectionData:
    """`kind` is a key of `FORMATS`, or "auto"."""
    folder, problems = Path(root), ProblemLog()
    if not folder.is_dir():
        hint = " Give the folder that holds both images and labels." if folder.exists() else ""
        raise BadArgument(f"{root} is not a folder.{hint}", "root")
    files, given = list(files_under(folder)), None if classes is None else check_classes(classes)
    if (found := read_labels(kind, contents := Folder(folder, files, problems, given))) is None:
        if other_layout(contents) is None:
            _raise_or_skip_errors(problems, folder, skip_bad=False)
        raise no_labels_error(kind, contents)
    chosen_format, labels = found
    annotations = labels.annotations
    names = _class_names(annotations, labels.classes, given, problems)
    if check_bool("ignore_stated_size", ignore_stated_size):
        annotations = [replace(annotation, size=None) for annotation in annotations]
    index = ImageIndex(files, folder)
    images, sources = _labelled_images(annotations, index, names, problems)
    # Where an annotation cannot be read, no image is known to be empty.
    takes_unlabelled = check_bool("background", background) and not problems.errors
    for path in (path for path in index.photos if path not in sources):
        place = path.relative_to(folder)
        if takes_unlabelled:
            with problems.collecting(place):
                images[path] = clean(
                    Annotation(path, str(place), "", None), path, {}, True, problems
                )
        elif background:
            problems.note("Not used as background, as some annotations cannot be read", place)
        else:
            problems.note("Not used, as it has no annotation (see data.background)", place)
    of_images = {path: sources.get(path, []) for path in images}
    splits = find_splits(of_images, contents, labels.split_lists)
    _raise_or_skip_errors(problems, folder, check_bool("skip_bad", skip_bad))
    if not images:
        raise DataError(f"None of the annotations in {folder} could be used.")
    wanted = (None if name is None else str(name) for name in (train, val))
    holdout = check_number("holdout", holdout, below=1)

    def hold_out(paths: list[Path]) -> set[Path]:
        if not by_name:
            return held_out_by_count(paths, holdout)
        places = [path.relative_to(folder) for path in paths]
        shown = [images[path].labels.tolist() for path in paths]
        return {paths[index] for index in held_out_by_name(places, shown, holdout)}

    chosen = choose_splits(splits, list(images), next(wanted), next(wanted), hold_out)
    (train_name, train_paths), (val_name, val_paths) = chosen.items()
    for path in sorted(set(images).difference(train_paths, val_paths, *splits.values())):
        problems.note("Not used, as it is in no split", path.relative_to(folder))
    used = {*train_paths, *val_paths}
    for name in (name for name, paths in splits.items() if not used.issuperset(paths)):
        problems.note("Other splits, which data.train or data.val can choose", name)
    return DetectionData(
        names,
        [images[path] for path in train_paths],
        [images[path] for path in val_paths],
        f"{chosen_format.title} in {folder}",
        (train_name, val_name),
        labels.category_ids,
        dict(problems.notes),
    )


def _class_names(
    annotations: list[Annotation],
    declared: list[str],
    given: list[str] | None,
    problems: ProblemLog,
) -> list[str]:
    first_places: dict[str, str] = {}
    for annotation in annotations:
        for each in annotation.objects:
            first_places.setdefault(each.name, annotation.place)
    found = declared or sorted(first_places)
    if len(names := given or found) > MOST_DETECTED_CLASSES:
        raise DataError(
            f"There are {len(names)} classes, and a detector's limit is {MOST_DETECTED_CLASSES}. "
            "Check that the labels are classes, or choose some with data.classes."
        )
    # Classes such as letters may differ only in case, but then a list says so.
    is_listed = given is not None or bool(declared)
    suspects = {_folded(name): name for name in names if not is_listed or name not in found}
    for name, place in first_places.items():
        twin = suspects.get(_folded(name), name)
        if twin != name and not (is_listed and name in names):
            raise DataError(
                f"{printable(place)} has the class {name!r}, which differs from {twin!r} only in "
                "case or width. Spell them alike, or list both in data.classes to keep them apart."
            )
        if name not in names:
            what = "A class that is not among the model's was left out"
            problems.note(what, f"{name} in {place}{suggestion(name, names)}")
    return names


def _folded(name: str) -> str:
    """Chinese and Japanese keyboards also type Latin letters at full width."""
    return unicodedata.normalize("NFKC", name).casefold()


def _labelled_images(
    annotations: list[Annotation], index: ImageIndex, names: list[str], problems: ProblemLog
) -> tuple[dict[Path, LabelledImage], dict[Path, list[Annotation]]]:
    """Return the usable images, and the annotations of each. A packed one gets a path too."""
    claims: dict[Path, list[Annotation]] = defaultdict(list)
    for annotation in annotations:
        with problems.collecting(annotation.place):
            source = annotation.source or index.find(annotation, problems)
            path = source.file / str(source.index) if isinstance(source, PackedImage) else source
            claims[path].append(annotation)
    labels, images = {name: label for label, name in enumerate(names)}, {}
    for path, (first, *others) in claims.items():
        with problems.collecting(first.place):
            if rivals := [each.place for each in others if each.objects != first.objects]:
                raise DataError(f"{rivals[0]} gives other boxes for the same image, {path.name}.")
            images[path] = clean(
                first, first.source or path, labels, len(claims) <= MOST_DECODED, problems
            )
    if TURNED in problems.notes:  # So the labelling tool cannot be trusted to honour the tag.
        undecided = set(problems.notes.pop(UNDECIDED, ()))
        for path in [path for path in images if claims[path][0].place in undecided]:
            del images[path]
            problems.errors.append(
                f"{claims[path][0].place}: other images were labelled without their EXIF rotation, "
                "and its boxes fit either way. If they ignore it too, remove the image's tag. If "
                "not, save the image upright."
            )
    return images, claims


def _raise_or_skip_errors(problems: ProblemLog, root: Path, skip_bad: bool) -> None:
    errors = problems.errors
    if errors and not skip_bad:
        lines = [printable(fault) for fault in errors[:_MOST_ERRORS_SHOWN]]
        if len(errors) > len(lines):
            lines.append(f"and {len(errors) - len(lines)} more.")
        raise DataError(
            f"Some annotations in {root} cannot be used. Mend them, or leave their images out with "
            "data.skip_bad=true.\n  " + "\n  ".join(lines)
        )
    for fault in errors:
        problems.note("Left out, as it cannot be used", fault)
