"""YOLO: a text file for each image, and a YAML file or a list that names the classes.

A line is a class's number and then a box's centre, width and height, or a polygon's corners. All
are shares of the image's sides.
"""

from collections.abc import Iterator
from pathlib import Path, PurePosixPath

from neutral_train.config.yaml_file import Document, read_document
from neutral_train.errors import ConfigError, DataError
from neutral_train.recipes.centernet.annotations import (
    Annotation,
    Folder,
    Instance,
    Labels,
    key_parts,
)
from neutral_train.recipes.class_lists import (
    is_class_list,
    name_of,
    the_one_list,
)
from neutral_train.recipes.images import SUFFIXES, clean_name
from neutral_train.recipes.parsing import around, from_centre, lines_of, number

_SPLITS = ("train", "val", "test")
_FURTHEST = 1.5  # A box may hang over the edge, but this is no share any more.


def read_yolo(folder: Folder) -> Labels:
    images = {_label_of(image): image for image in folder.ending_in(*SUFFIXES)}
    stems = {key_parts(image.name)[-1] for image in images.values()}
    files = [
        file
        for file in folder.ending_in(".txt")
        if not is_class_list(file)
        and (key_parts(file.stem)[-1] in stems or _is_among_labels(file.relative_to(folder.root)))
    ]
    if not files:
        return Labels([])
    documents = list(_data_files(folder))
    named = {folder.place(Path(each.path)): _names_in(each) for each in documents}
    classes = the_one_list(named) or folder.listed_classes()
    has_keypoints = any("kpt_shape" in each.data for each in documents)
    annotations = []
    for file in files:
        with folder.problems.collecting(place := folder.place(file)):
            objects = [_object(n, line, classes, has_keypoints) for n, line in lines_of(file)]
            own = Annotation(file, place, "", None, objects, is_own_file=True, is_relative=True)
            own.source = images.get(file)
            annotations.append(own)
    if any(each.objects for each in annotations) and not folder.problems.errors:
        annotations += _backgrounds(images, files, folder)
    labels = Labels(annotations, classes or [])
    if len(documents) == 1:
        _read_splits(documents[0], labels, folder)
    return labels


def _is_among_labels(file: Path) -> bool:
    return "labels" in file.parent.parts and file.stem.lower() not in _SPLITS


def _label_of(image: Path) -> Path:
    """Where Ultralytics looks: the last folder called images is called labels."""
    before, found, after = image.as_posix().rpartition("/images/")
    return (Path(before, "labels", after) if found else image).with_suffix(".txt")


def _backgrounds(images: dict[Path, Path], files: list[Path], folder: Folder) -> list[Annotation]:
    """An image with no objects needs no file, where its neighbours have theirs."""
    labelled, folders = set(files), {file.parent for file in files}
    found = []
    for file, image in images.items():
        if file not in labelled and file.parent in folders and file.parent != image.parent:
            folder.problems.note("Has no label file, so it shows no object", folder.place(image))
            found.append(Annotation(file, folder.place(image), "", None, [], True, source=image))
    return found


def _data_files(folder: Folder) -> Iterator[Document]:
    for file in folder.ending_in(".yaml", ".yml"):
        try:
            document = read_document(file)
        except ConfigError as error:
            if b"names" in file.read_bytes().replace(b"\0", b""):
                raise DataError(str(error)) from None
        else:
            if "names" in document.data:
                yield document


def _names_in(document: Document) -> list[str]:
    """As they are spelt: a class may be called no, or 007."""
    given = document.data["names"]
    count = len(given) if isinstance(given, (list, dict)) else 0
    keys = (("names", str(n) if isinstance(given, dict) else n) for n in range(count))
    names = [document.spellings.get(key) for key in keys]
    if not names or None in names:
        raise DataError(
            f"{document.where(('names',))}: names must be a list, or numbered from 0 with no gap."
        )
    if document.data.get("nc") not in (None, "", count, str(count)):
        raise DataError(f"{document.where(('nc',))}: nc is not the number of names, {count}.")
    return [clean_name(str(name)) for name in names]


def _object(count: int, line: str, classes: list[str] | None, has_keypoints: bool) -> Instance:
    label, *words = line.split()
    words = words[:4] if has_keypoints else words
    if len(words) < 4 or len(words) % 2:
        raise DataError(
            f"line {count} has {len(words) + 1} values. YOLO has a class, and then a box's x, y, "
            "width and height or a polygon's corners, with spaces between."
        )
    name = name_of(label, classes, f"line {count}")
    values = [number(word, f"a value of line {count}") for word in words]
    if max(map(abs, values)) > _FURTHEST:
        raise DataError(f"line {count} is not in shares of the image's sides, from 0 to 1.")
    return Instance(name, from_centre(*values) if len(values) == 4 else around(values))


def _read_splits(document: Document, labels: Labels, folder: Folder) -> None:
    """An image that is named for training stays there, whatever else names it."""
    folders = {parent for file in folder.files for parent in file.parents}
    known = {path for path in (*folders, *folder.files) if path.is_relative_to(folder.root)}
    for split in _SPLITS:
        given = document.data.get(split) or []
        for stated in given if isinstance(given, list) else [given]:
            if (
                path := _located(str(stated), Path(document.path).parent, folder.root, known)
            ) is None:
                folder.problems.note("A split's place does not exist", f"{split}: {stated}")
            elif path.is_file():
                labels.split_lists.setdefault(path, split)
            for each in labels.annotations if path else ():
                if (
                    each.split is None
                    and isinstance(each.source, Path)
                    and path in each.source.parents
                ):
                    each.split = split


def _located(stated: str, home: Path, root: Path, known: set[Path]) -> Path | None:
    """Roboflow writes ../train/images, and others the path on their own machine."""
    parts = [each for each in PurePosixPath(stated.replace("\\", "/")).parts if each.strip("./")]
    endings = [parts[start:] for start in range(len(parts))]
    # A bare "images" that is left of a longer path could be any split's.
    endings = [each for each in endings if each != ["images"] or len(parts) == 1]
    candidates = (Path(base, *ending) for ending in endings for base in (home, root))
    return next((path for path in candidates if path in known), None)
