"""Reads a config's `data` section."""

from collections.abc import Callable, Collection
from pathlib import Path
from typing import Any

from neutral_train.recipes.augmentation import Augmentation
from neutral_train.recipes.classification.digits import read_digits
from neutral_train.recipes.classification.idx import is_idx_file, read_idx_folder
from neutral_train.recipes.classification.image_files import ImageSettings, datasets_of
from neutral_train.recipes.classification.image_folder import list_folder
from neutral_train.recipes.classification.image_lists import list_lines, list_records
from neutral_train.recipes.classification.labelled_data import LabelledData, from_user
from neutral_train.recipes.config import Config
from neutral_train.recipes.images import AUTO, files_under
from neutral_train.recipes.parts import absolute, field_names, pop_name
from neutral_train.recipes.user_code import absolute_path, import_callable, is_import_path
from neutral_train.utils.checks import BadArgument, check_int

OF_IMAGE_FILES = {"folder": list_folder, "rec": list_records, "lst": list_lines}
_OF_ARRAYS: dict[str, Callable[..., LabelledData]] = {"digits": read_digits, "idx": read_idx_folder}
_LOADER_KEYS = ("name", "batch_size", "workers")


def read_data(
    config: Config, by_name: bool = True, trained_on: Collection[int] | None = None
) -> LabelledData:
    settings = config.section("data")
    with config.blaming("data"):
        resolved = config.resolved["data"] = {
            "name": None,
            "batch_size": check_int("batch_size", settings.pop("batch_size", 64), 1),
            "workers": check_int("workers", settings.pop("workers", 0)),
        }
        if is_import_path(settings.get("name")):
            reader = import_callable(name := settings.pop("name"), config.folder)
            resolved["name"] = absolute_path(name, config.folder)
            given = config.build("data", reader, settings, None, _LOADER_KEYS, saves_defaults=False)
            return from_user(given, resolved["name"])
        if "root" in settings:
            settings["root"] = absolute(settings["root"])
        name = pop_name(settings, "digits", {AUTO: None, **OF_IMAGE_FILES, **_OF_ARRAYS})
        name = resolved["name"] = _kind_at(settings.get("root")) if name == AUTO else name
    known = [*_LOADER_KEYS, *field_names(Augmentation)]
    settings = {key: value for key, value in settings.items() if key not in known}
    if name in _OF_ARRAYS:
        if settings.get("size") == AUTO:  # Arrays have theirs.
            del settings["size"]
        return config.build("data", _OF_ARRAYS[name], settings, also_known=known)
    chosen = config.build("data", ImageSettings, settings, also_known=known)
    with config.blaming("data"):
        data = datasets_of(OF_IMAGE_FILES[name](chosen), chosen, by_name, trained_on)
    if chosen.size == AUTO:
        resolved["size"] = list(data.input_shape[1:])
    return data


def _kind_at(root: Any) -> str:
    if root is None:
        raise BadArgument(
            "add data.root=DIR, where DIR has a folder of images for each class.", "root"
        )
    files = list(files_under(Path(root))) if Path(root).is_dir() else []
    suffixes = {file.suffix.lower() for file in files}
    kinds = {
        "rec": ".rec" in suffixes,
        "lst": ".lst" in suffixes,
        "idx": any(map(is_idx_file, files)),
    }
    return next((kind for kind, is_there in kinds.items() if is_there), "folder")
