"""CenterNet as a task of the command line."""

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from PIL.Image import Image

from neutral_train.recipes import Config, OnnxGraph, Predictor, SavedModel, Scores, Task, Training
from neutral_train.recipes.centernet import build_model, evaluation, onnx_form, settings, training
from neutral_train.recipes.centernet.boxes import Detections
from neutral_train.recipes.centernet.detector import Detector
from neutral_train.recipes.centernet.drawing import draw_boxes
from neutral_train.recipes.centernet.validation import SHOWN_SCORE
from neutral_train.recipes.images import AUTO
from neutral_train.recipes.parts import from_data_section
from neutral_train.recipes.saved_model import DETECTOR_KEY
from neutral_train.utils.checks import listing
from neutral_train.utils.text import printable


class DetectionPredictor(Predictor):
    def __init__(self, saved: SavedModel) -> None:
        config, classes = saved.config, saved.classes()
        chosen = settings.read_model_settings(config)
        inputs = from_data_section(config, settings.InputSettings)
        if inputs.size == AUTO:
            raise config.error(("data", "size"), "only training can choose a size. Give one.")
        saved.load_into(model := build_model(classes, chosen.name, backend=config.backend()))
        self._saved, self.detector = saved, Detector(model, classes, inputs, chosen)
        self._threshold = SHOWN_SCORE if saved.threshold is None else saved.threshold
        # The default top_k is meant for scoring, and must not drop objects from a crowded image.
        is_set = config.is_overridden("model", "top_k") or chosen.top_k != type(chosen).top_k
        self._is_capped = is_set or not self._threshold
        self.about = {"classes": classes, "threshold": self._threshold}

    def evaluate(self) -> Scores:
        return evaluation.score(self.detector, self._saved)

    def detect(self, image: Image) -> Detections:
        [found] = self.detector.detect([image], math.inf if self._is_capped else self._threshold)
        return found.select(found.scores >= self._threshold)

    def predict(self, image: Image) -> dict[str, Any]:
        objects, category_ids = [], self._saved.record.get("category_ids", {})
        for box, score, label in zip(*self.detect(image), strict=True):
            name = self.detector.classes[label]
            ids = {"category_id": category_ids[name]} if name in category_ids else {}
            objects.append(
                {"class": name, **ids, "score": round(score, 5), "box": box.round(2).tolist()}
            )
        return {"objects": objects}

    def draw(self, image: Image, prediction: Mapping[str, Any]) -> Image:
        classes, objects = self.detector.classes, prediction["objects"]
        boxes, scores = (np.array([each[key] for each in objects]) for key in ("box", "score"))
        labels = np.array([classes.index(each["class"]) for each in objects])
        return draw_boxes(image, Detections(boxes, scores, labels), classes)

    def summarise(self, entries: Sequence[Mapping[str, Any]]) -> str:
        counts = Counter(each["class"] for entry in entries for each in entry["objects"])
        names = [f"{count} {name}" for name, count in counts.most_common()]
        found = listing(names, 10) or "nothing. Try a lower --threshold"
        return printable(f"Found in {len(entries)} images: {found}.")

    def export(self, graph: OnnxGraph) -> None:
        onnx_form.write(graph, self.detector, self._threshold, self._is_capped)


class CenterNetTask(Task):
    config_file = Path(__file__).with_name("centernet.yaml")
    record_key = DETECTOR_KEY

    def prepare(self, config: Config) -> Training:
        return training.prepare(config)

    def load(self, saved: SavedModel) -> DetectionPredictor:
        return DetectionPredictor(saved)


task = CenterNetTask()
