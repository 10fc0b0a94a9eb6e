"""From a folder of labelled images to the two splits of a run."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from neutral_train.errors import DataError
from neutral_train.recipes.centernet.annotations import Annotation, ProblemLog, clean_name
from neutral_train.recipes.centernet.boxes import DetectionData, LabelledImage
from neutral_train.recipes.centernet.cleaning import TURNED, UNDECIDED, clean
from neutral_train.recipes.centernet.coco import read_coco
from neutral_train.recipes.centernet.image_index import ImageIndex
from neutral_train.recipes.centernet.splits import choose_splits, find_splits, held_out_by_count
from neutral_train.recipes.centernet.voc import read_voc
from neutral_train.recipes.holdout import held_out_by_name
from neutral_train.recipes.images import files_under
from neutral_train.utils.checks import BadArgument, check_bool, check_number, suggestion
from neutral_train.utils.text import printable

_TITLES = {"voc": "Pascal VOC", "coco": "COCO"}
_MOST_DECODED = 5000  # Beyond this only the images' headers are checked before training.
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
    """`kind` is "voc", "coco" or "auto"."""
    folder, problems = Path(root), ProblemLog()
    if not folder.is_dir():
        hint = " Give the folder that holds both images and labels." if folder.exists() else ""
        raise BadArgument(f"{root} is not a folder.{hint}", "root")
    files = list(files_under(folder))
    kind, annotations, category_ids = _read_annotations(kind, files, folder, problems)
    names = _class_names(annotations, list(category_ids), classes, problems)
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
    splits = find_splits({path: sources.get(path, []) for path in images}, files, folder, problems)
    _raise_or_skip_errors(problems, folder, check_bool("skip_bad", skip_bad))
    if not images:
        raise DataError(f"None of the annotations in {folder} could be used.")
    wanted = (None if name is None else str(name) for name in (train, val))
    holdout = check_number("holdout", holdout, below=1)

    def hold_out(paths: list[Path]) -> set[Path]:
        if not by_name:
            return held_out_by_count(paths, holdout)
        places = [path.relative_to(folder) for path in paths]
        labels = [images[path].labels.tolist() for path in paths]
        return {paths[index] for index in held_out_by_name(places, labels, holdout)}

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
        f"{_TITLES[kind]} in {folder}",
        (train_name, val_name),
        category_ids,
        dict(problems.notes),
    )


def _read_annotations(
    kind: str, files: list[Path], root: Path, problems: ProblemLog
) -> tuple[str, list[Annotation], dict[str, Any]]:
    xml, json = (
        [file for file in files if file.suffix.lower() == end] for end in (".xml", ".json")
    )
    of_json = ProblemLog()  # A stray JSON file is no error in a VOC folder.
    voc = read_voc(xml, root, problems) if kind != "coco" else []
    coco, category_ids = read_coco(json, root, of_json) if kind != "voc" else ([], {})
    if voc and coco:
        raise BadArgument(
            f"{root} holds both Pascal VOC and COCO annotations. Choose with data.name=voc or "
            "data.name=coco.",
            "root",
        )
    if voc:
        return "voc", voc, {}
    problems.errors += of_json.errors
    problems.notes.update(of_json.notes)
    if not coco:
        _raise_or_skip_errors(problems, root, skip_bad=False)
        raise BadArgument(
            f"{root} holds no {_TITLES.get(kind, 'Pascal VOC or COCO')} annotations, among "
            f"{len(xml)} .xml and {len(json)} .json files. Export the labels in that format.",
            "root",
        )
    return "coco", coco, category_ids


def _class_names(
    annotations: list[Annotation], declared: list[str], given: Any, problems: ProblemLog
) -> list[str]:
    first_places: dict[str, str] = {}
    for annotation in annotations:
        for each in annotation.objects:
            first_places.setdefault(each.name, annotation.place)
    found = declared or sorted(first_places)
    names = found if given is None else check_classes(given)
    # Classes such as letters may differ only in case, but then a list says so.
    is_listed = given is not None or bool(declared)
    suspects = {name.casefold(): name for name in names if not is_listed or name not in found}
    for name, place in first_places.items():
        twin = suspects.get(name.casefold(), name)
        if twin != name and not (is_listed and name in names):
            raise DataError(
                f"{printable(place)} has the class {name!r}, which differs from {twin!r} only in "
                "case. Spell them alike, or list both in data.classes to keep them apart."
            )
        if name not in names:
            what = "A class that is not among the model's was left out"
            problems.note(what, f"{name} in {place}{suggestion(name, names)}")
    return names


def check_classes(given: Any) -> list[str]:
    is_list = isinstance(given, (list, tuple)) and all(type(n) in (str, int) for n in given)
    names = [clean_name(str(name)) for name in given] if is_list else []
    if not names or len(set(names)) < len(names):
        message = f"classes must be a list of different names, such as [cat, dog], not {given!r}."
        raise BadArgument(message, "classes")
    return names


def _labelled_images(
    annotations: list[Annotation], index: ImageIndex, names: list[str], problems: ProblemLog
) -> tuple[dict[Path, LabelledImage], dict[Path, list[Path]]]:
    """Return the usable images, and the files that speak of each image."""
    claims: dict[Path, list[Annotation]] = defaultdict(list)
    for annotation in annotations:
        with problems.collecting(annotation.place):
            claims[index.find(annotation, problems)].append(annotation)
    labels, images = {name: label for label, name in enumerate(names)}, {}
    for path, (first, *others) in claims.items():
        with problems.collecting(first.place):
            if rivals := [each.place for each in others if each.objects != first.objects]:
                raise DataError(f"{rivals[0]} gives other boxes for the same image, {path.name}.")
            images[path] = clean(first, path, labels, len(claims) <= _MOST_DECODED, problems)
    if TURNED in problems.notes:  # So the labelling tool cannot be trusted to honour the tag.
        undecided = set(problems.notes.pop(UNDECIDED, ()))
        for path in [path for path in images if claims[path][0].place in undecided]:
            del images[path]
            problems.errors.append(
                f"{claims[path][0].place}: other images were labelled without their EXIF rotation, "
                "and its boxes fit either way. If they ignore it too, remove the image's tag. If "
                "not, save the image upright."
            )
    return images, {path: [each.file for each in own] for path, own in claims.items()}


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
