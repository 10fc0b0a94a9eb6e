"""Builds a CenterNet run from a config."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import neutral_train as nt
from neutral_train.backend.registry import frameworks
from neutral_train.errors import DataError
from neutral_train.recipes.centernet import build_loss, build_model, initial_weights, settings
from neutral_train.recipes.centernet.boxes import Array, DetectionData, LabelledImage
from neutral_train.recipes.centernet.checkpoint import DetectorRecord
from neutral_train.recipes.centernet.detector import Detector
from neutral_train.recipes.centernet.inputs import Augmentation, box_sizes, normalised
from neutral_train.recipes.centernet.maps import encode
from neutral_train.recipes.centernet.report import data_report
from neutral_train.recipes.centernet.splits import fingerprints, without_training_images
from neutral_train.recipes.centernet.validation import MAP_METRIC, Validation, score_table
from neutral_train.recipes.config import Config
from neutral_train.recipes.holdout import SplitByName, splits_by_name
from neutral_train.recipes.parts import (
    TaskDefaults,
    build_trainer,
    choose_backend,
    resolve_work_dir,
    where,
)
from neutral_train.utils.checks import check_int
from neutral_train.utils.files import write_text
from neutral_train.utils.text import printable

# At the full rate the dcnv2 models score lower, above all on small objects.
_SLOW_OFFSETS = {"*.offset_*": {"lr_mult": 0.1}}


@dataclass
class _TrainingDataset:
    images: Sequence[LabelledImage]
    classes: list[str]
    size: tuple[int, int]
    augmentation: Augmentation

    def __len__(self) -> int:
        return len(self.images)

    def __getitem__(self, index: int) -> tuple[Array, ...]:
        pixels, boxes, labels = self.augmentation(self.images[index], self.size)
        return normalised(pixels), *encode(boxes, labels, len(self.classes), self.size)


class _ReportSaver(nt.HookBase):
    def __init__(self, text: str) -> None:
        self._text = text

    def before_train(self) -> None:
        if nt.is_main_process():
            write_text(Path(self.trainer.work_dir, "data_report.txt"), f"{self._text}\n")

    def earlier_run_files(self) -> list[Path]:
        return list(Path(self.trainer.work_dir).glob("data_report.txt"))


def build(config: Config, default_name: str) -> nt.Trainer:
    """Return a Trainer that is ready to train. Its folder defaults to `default_name`-backend."""
    with config.blaming():
        seed = check_int("seed", config.get("seed", 0))
        backend = choose_backend(config.get("backend"), list(frameworks()))
    config.resolved.update(task="centernet", backend=backend, work_dir=None, seed=seed)
    resolve_work_dir(config, default_name)
    loss = _build_loss(config, backend)
    inputs = settings.from_data_section(config, settings.InputSettings)
    augmentation = settings.from_data_section(config, Augmentation)
    chosen = settings.read_model_settings(config, augmentation.flip)
    by_name = splits_by_name(config)
    data = settings.read_data(config, by_name)
    trained_on = fingerprints(data.train)
    data = without_training_images(data, trained_on)
    print(data_report(data, inputs.size))
    if not any(len(image.boxes) for image in data.train):
        raise DataError(f"There is no box to train on in {data.split_names[0]!r}. See data.train.")
    model = _build_model(config, chosen, data, inputs.size)
    samples = _TrainingDataset(data.train, data.classes, inputs.size, augmentation)
    loader = nt.data.Loader(samples, inputs.batch_size, True, seed=seed, workers=inputs.workers)
    detector = Detector(model, data.classes, inputs, chosen)
    validation = Validation(detector, data.val)
    can_score = any((~image.difficult & ~image.crowd).any() for image in data.val)
    groups = _SLOW_OFFSETS if chosen.name.endswith("dcnv2") else {}
    defaults = TaskDefaults(MAP_METRIC, (MAP_METRIC, "AP/"), groups)
    evaluate = validation if can_score else None
    trainer = build_trainer(config, model, loader, loss, evaluate, defaults)
    record = DetectorRecord(config.resolved, data, trained_on)
    report = _ReportSaver(data_report(data, inputs.size, in_full=True))
    trainer.register_hooks([record, report])
    if by_name:
        trainer.register_hook(SplitByName())
    validation.log_image = trainer.log_image
    unscored = "" if can_score else ". No box is held out, so the run is not scored"
    height, width = inputs.size
    print(f"{where(trainer, backend)}: CenterNet {chosen.name}, {width} by {height}{unscored}")
    return trainer


def outcome(trainer: nt.Trainer) -> str | None:
    latest = {name: buffer.latest for name, buffer in trainer.metric_storage.items()}
    if MAP_METRIC not in latest:
        return None
    by_class = {name[3:]: value for name, value in latest.items() if name.startswith("AP/")}
    return score_table(by_class, latest[MAP_METRIC])


def _build_loss(config: Config, backend: str) -> Any:
    weights = config.get("loss", {})
    if not isinstance(weights, dict):
        raise config.error(("loss",), "loss holds the weights size_weight and offset_weight.")
    config.check_keys(("loss",), weights, ("size_weight", "offset_weight"))
    weights = {name: value for name, value in weights.items() if value is not None}
    return config.build("loss", build_loss, weights, {"backend": backend}, also_known=())


def _build_model(
    config: Config, chosen: settings.ModelSettings, data: DetectionData, size: tuple[int, int]
) -> Any:
    backend, seed = config.resolved["backend"], config.resolved["seed"]
    model = build_model(data.classes, chosen.name, backend=backend)
    initial_weights.initialise(model, seed, box_sizes(data.train, size))
    with config.blaming("model"):
        if chosen.weights:
            print(printable(initial_weights.load_pretrained(model, data.classes, chosen.weights)))
        elif chosen.backbone:
            print(printable(initial_weights.load_backbone(model, chosen.backbone)))
    return model
