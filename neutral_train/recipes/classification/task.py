"""Classification as a task of the command line."""

from collections import Counter
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from PIL.Image import Image

import neutral_train as nt
from neutral_train.backend.registry import get_backend
from neutral_train.errors import DataError, UsageError
from neutral_train.recipes import Config, OnnxGraph, Predictor, SavedModel, Scores, Task, Training
from neutral_train.recipes.classification import scoring, training
from neutral_train.recipes.classification.confusion import by_class
from neutral_train.recipes.classification.image_files import check_channels
from neutral_train.recipes.classification.inputs import prepared
from neutral_train.recipes.classification.labelled_data import LabelledData
from neutral_train.recipes.classification.models import build_classifier
from neutral_train.recipes.classification.reading import OF_IMAGE_FILES, read_data
from neutral_train.recipes.images import AUTO, check_sides, resized
from neutral_train.recipes.own_data import point_at_data, training_fingerprints
from neutral_train.recipes.user_code import is_import_path
from neutral_train.utils.checks import listing
from neutral_train.utils.text import printable, table

_NUM_RUNNERS_UP = 4
_MOST_LISTED = 20


class ClassPredictor(Predictor):
    def __init__(self, saved: SavedModel) -> None:
        config = saved.config
        if config.named_backend:
            get_backend(config.named_backend)  # The user's code may import its framework.
        self._saved, self._classes, self._shape = saved, saved.classes(), _sample_shape(saved)
        self._classifier = build_classifier(config, self._shape, len(self._classes))
        saved.load_into(self._classifier.model)
        self.about = {"classes": self._classes}

    def evaluate(self) -> Scores:
        saved, classes, (model, normalisation) = self._saved, self._classes, self._classifier
        data, settings = self._evaluation_data(), saved.config.resolved["data"]
        if data.val is None:
            raise DataError("The run held nothing out. Give other images as data.root=DIR.")
        if data.classes != classes[: data.num_classes] or data.input_shape != self._shape:
            raise DataError(
                f"The model takes {self._shape} and knows {listing(classes)}, but the data has "
                f"{data.input_shape} and {listing(data.classes)}."
            )
        print(printable(f"{saved.path} on {len(data.val)} images ({data.split})."))
        dataset = prepared(
            data.val, classes, None if is_import_path(settings["name"]) else normalisation
        )
        loader = nt.data.Loader(dataset, settings["batch_size"], workers=settings["workers"])
        # Without a record, nothing says which images these weights have seen.
        title = scoring.HELD_OUT if saved.record else "Accuracy, with any training images"
        scores, confusions = scoring.score(model, loader, classes, {}, title)
        scores.values = {
            "split": data.split,
            "images": len(data.val),
            "accuracy": scores.values[scoring.ACCURACY],
            "by_class": {classes[n]: a / b for n, (a, b) in by_class(confusions).items()},
            "confusions": [
                {"true": classes[truth], "predicted": classes[guess], "count": count}
                for (truth, guess), count in sorted(confusions.items())
            ],
        }
        return scores

    def _evaluation_data(self) -> LabelledData:
        saved, data = self._saved, self._saved.config.values["data"]
        saved.require_left_out("data")
        kind, is_own = data.get("name", AUTO), True
        if kind in ("digits", "idx") and "root" not in data:
            point_at_data(saved, (), kind == "idx")
        elif kind in (AUTO, *OF_IMAGE_FILES) or kind == "digits":
            is_own = point_at_data(saved, ("batch_size", "size", "channels"), needs_root=True)
        # Arrays have no fingerprints, so only the run's own share keeps its training images out.
        recorded = saved.record.get("data", {}).get("holdout", 1)
        if is_own and kind in ("digits", "idx") and _exceeds(data.get("holdout"), recorded):
            raise saved.config.error(("data", "holdout"), f"the run held out only {recorded}.")
        if not is_own or kind in (AUTO, *OF_IMAGE_FILES):
            settings = {
                "name": AUTO,
                "holdout": 0,
                "size": self._shape[1:],
                "channels": self._shape[0],
            }
            data.update(settings | data, classes=self._classes)  # Labels are matched by name.
        return read_data(saved.config, saved.split_by_name, training_fingerprints(saved))

    def _refuse_other_inputs(self) -> None:
        if not self._saved.record.get("is_pixels", True):
            raise UsageError(
                f"{self._saved.path} was not trained on plain pixels, so it is unknown how to "
                "prepare an image. Use nt.load_weights with nt.predict or nt.export_onnx."
            )

    def probabilities(self, image: Image) -> Any:
        self._refuse_other_inputs()
        (model, normalisation), (channels, *size) = self._classifier, self._shape
        pixels = resized(image.convert("L") if channels == 1 else image, size) / np.float32(255)
        batch = (normalisation(pixels) if normalisation else pixels)[None]
        logits = nt.predict(model, batch)
        if np.shape(logits) != (1, len(self._classes)):
            raise UsageError(f"The model must give one logit for each of {listing(self._classes)}.")
        odds = np.exp(logits[0].astype(np.float64) - logits.max())
        return odds / odds.sum()

    def predict(self, image: Image) -> dict[str, Any]:
        chances = self.probabilities(image)
        best, *others = (
            {"class": self._classes[n], "score": round(float(chances[n]), 5)}
            for n in np.argsort(-chances, kind="stable")[: 1 + _NUM_RUNNERS_UP]
        )
        return {**best, "runners_up": others}

    def summarise(self, entries: Sequence[Mapping[str, Any]]) -> str:
        if len(entries) <= _MOST_LISTED:
            return table(
                [(e["file"], e["class"], f"{e['score']:.1%}") for e in entries], right=(2,)
            )
        counts = Counter(entry["class"] for entry in entries).most_common()
        return printable(f"Found: {listing([f'{count} {name}' for name, count in counts], 10)}.")

    def export(self, graph: OnnxGraph) -> None:
        self._refuse_other_inputs()
        (model, normalisation), (channels, *size) = self._classifier, self._shape
        batch = graph.Div(graph.resized(graph.images(channels), size), 255.0)
        if normalisation:
            batch = graph.Div(graph.Sub(batch, normalisation.mean), normalisation.std)
        logits, *_ = graph.network(model, batch, self._classifier.input_shape(self._shape))
        labels, shape = graph.ArgMax(logits, axis=1, keepdims=0), ("batch", len(self._classes))
        graph.output("probabilities", graph.Softmax(logits, axis=1), np.float32, shape)
        graph.output("labels", labels, np.int64, ["batch"])
        names = graph.Gather(np.array(self._classes, object), labels)
        graph.output("names", names, object, ["batch"])


def _exceeds(holdout: Any, recorded: float) -> bool:
    return isinstance(holdout, (int, float)) and holdout > recorded


def _sample_shape(saved: SavedModel) -> tuple[int, ...]:
    data = saved.config.section("data")
    if saved.record and not saved.config.is_overridden("data", "size"):
        return tuple(saved.record["input_shape"])
    with saved.config.blaming("data"):
        return check_channels(data.get("channels", 3)), *check_sides(data.get("size", 32))


class ClassificationTask(Task):
    config_file = Path(__file__).with_name("classification.yaml")

    def prepare(self, config: Config) -> Training:
        return training.prepare(config)

    def load(self, saved: SavedModel) -> ClassPredictor:
        return ClassPredictor(saved)


task = ClassificationTask()
