"""Runs a saved model over image files."""

from collections import Counter
from collections.abc import Sequence
from pathlib import Path

from neutral_train.errors import DataError, UsageError
from neutral_train.recipes.images import DRAWING_SUFFIX, images_under, open_upright
from neutral_train.recipes.results import write_json
from neutral_train.recipes.task import Predictor
from neutral_train.utils.files import writing
from neutral_train.utils.text import printable


def list_images(names: Sequence[str]) -> dict[Path, Path]:
    """Map each image to the name of its drawing. Subfolders are kept, and no name repeats."""
    if not names:
        raise UsageError("Name the images, or a folder of them, after the checkpoint.")
    images: dict[Path, Path] = {}
    uses: Counter[str] = Counter()
    for given in (Path(name).expanduser() for name in names):
        found = images_under(given) if given.is_dir() else [given] if given.is_file() else []
        if not found:
            raise DataError(f"There is no image {'in' if given.is_dir() else 'at'} {given}.")
        for path in found:
            stem = str(path.relative_to(given if given.is_dir() else given.parent).with_suffix(""))
            while uses[stem.casefold()]:
                uses[stem.casefold()] += 1
                stem += f"-{uses[stem.casefold()]}"
            uses[stem.casefold()] = 1
            images.setdefault(path, Path(stem + DRAWING_SUFFIX))
    return images


def predict(
    predictor: Predictor, checkpoint: Path, images: dict[Path, Path], output: Path, draws: bool
) -> None:
    """An unreadable image raises only after the others' results are written."""
    json_path, entries, errors = output / "predictions.json", [], []
    with writing(json_path):
        json_path.touch()  # Better to fail now than after the last image.
    for path, drawing in images.items():
        try:
            image = open_upright(path)
        except DataError as error:
            errors.append(printable(str(error)))
            continue
        prediction = predictor.predict(image)
        entry = {"file": str(path), "width": image.width, "height": image.height}
        if draws and (picture := predictor.draw(image, prediction)):
            with writing(output / drawing):
                picture.save(output / drawing, quality=92)
            entry["drawing"] = drawing.as_posix()
        entries.append({**entry, **prediction})
    write_json(json_path, {"checkpoint": str(checkpoint), **predictor.about, "images": entries})
    print(predictor.summarise(entries))
    beside = ", and the drawings beside it" * any("drawing" in entry for entry in entries)
    print(printable(f"The results are in {json_path}{beside}."))
    if errors:
        raise DataError(
            "\n  ".join([f"{len(errors)} of {len(images)} images were left out.", *errors])
        )
