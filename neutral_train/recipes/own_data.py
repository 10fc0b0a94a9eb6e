"""Which data a saved model is scored on: its run's held-out share, or another folder."""

from collections.abc import Collection
from contextlib import suppress
from pathlib import Path

from neutral_train.config.yaml_file import read_document
from neutral_train.errors import DataError, UsageError
from neutral_train.recipes.holdout import fingerprint
from neutral_train.recipes.images import SUFFIXES, Source, files_under, packed_in
from neutral_train.recipes.saved_model import SavedModel


def training_fingerprints(saved: SavedModel) -> set[int]:
    return set(map(int, saved.record.get("trained_on", ())))


def point_at_data(saved: SavedModel, kept: Collection[str], needs_root: bool) -> bool:
    """Complete the `data` settings. Return whether they name the run's own data.

    How that was read and split says nothing of another folder, so only the keys `kept` carry over.
    """
    config, data = saved.config, saved.config.values["data"]
    trained_on, root = training_fingerprints(saved), config.section("data").get("root")
    if root is None and needs_root:
        root = data["root"] = _root_in_config(saved.path)
        if (
            root is None
            or not saved.record
            or (trained_on and not _holds_most_of(root, trained_on))
        ):
            raise UsageError(
                f"The images that {saved.path} was trained with cannot be found through a "
                "config.yaml beside it. Give their folder, or another, as data.root=DIR."
            )
    elif root is not None and not _holds_most_of(root, trained_on):
        for key in data.keys() - kept:
            if not config.is_overridden("data", key) and not config.is_overridden("data"):
                del data[key]
        return False
    return True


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
    images: list[Source] = []
    for file in filter(Path.is_file, files_under(folder)):
        if file.suffix.lower() in SUFFIXES:
            images.append(file)
        elif file.suffix.lower() == ".rec":
            with suppress(DataError):  # It need not be among the files that get used.
                images += packed_in(file)
    return 2 * len(trained_on.intersection(map(fingerprint, images))) > len(trained_on)
