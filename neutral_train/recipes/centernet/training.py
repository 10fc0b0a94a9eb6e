"""Builds a CenterNet run from a config."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import neutral_train as nt
from neutral_train.errors import DataError
from neutral_train.recipes.centernet import (
    build_loss,
    build_model,
    build_region_loss,
    initial_weights,
    settings,
)
from neutral_train.recipes.centernet.boxes import Array, DetectionData, LabelledImage
from neutral_train.recipes.centernet.copy_paste import CopyPaste
from neutral_train.recipes.centernet.detector import Detector
from neutral_train.recipes.centernet.inputs import BoxAugmentation, box_sizes, normalised, size_for
from neutral_train.recipes.centernet.maps import Targets, encode, encode_regions
from neutral_train.recipes.centernet.report import data_report
from neutral_train.recipes.centernet.splits import fingerprints, without_training_images
from neutral_train.recipes.centernet.validation import (
    COCO_METRIC,
    MAP_METRIC,
    Validation,
)
from neutral_train.recipes.config import Config
from neutral_train.recipes.holdout import SplitByName, may_choose_checkpoint, splits_by_name
from neutral_train.recipes.images import AUTO
from neutral_train.recipes.parts import (
    from_data_section,
    pop_name,
)
from neutral_train.recipes.task import Training
from neutral_train.utils.text import printable

# At the full rate the dcnv2 models score lower, above all on small objects.
_SLOW_OFFSETS = {"*.offset_*": {"lr_mult": 0.1}}
_STEM_LAYERS = 4
_LOSSES: dict[str, tuple[Callable[..., Any], Callable[..., Targets]]] = {
    "gluoncv": (build_loss, encode),
    "region": (build_region_loss, encode_regions),
}


@dataclass
class _TrainingDataset:
    images: Sequence[LabelledImage]
    classes: list[str]
    size: tuple[int, int]
    augmentation: BoxAugmentation
    encode: Callable[..., Targets]

    def __post_init__(self) -> None:
        self._paste = CopyPaste(self.images, self.size, self.augmentation)

    def __len__(self) -> int:
        return len(self.images)

    def __getitem__(self, index: int) -> tuple[Array, ...]:
        pixels, boxes, labels = self.augmentation(self._paste(self.images[index]), self.size)
        return normalised(pixels), *self.encode(boxes, labels, len(self.classes), self.size)


def prepare(config: Config) -> Training:
    backend = config.backend()
    loss, encoder = _build_loss(config, backend)
    inputs = from_data_section(config, settings.InputSettings)
    augmentation = from_data_section(config, BoxAugmentation)
    chosen = settings.read_model_settings(config, augmentation.flip)
    by_name = splits_by_name(config)
    data = settings.read_data(config, by_name)
    trained_on = fingerprints(data.train)
    data = without_training_images(data, trained_on)
    has_boxes = any(len(image.boxes) for image in data.train)
    if inputs.size == AUTO:
        inputs.size = size_for(data.train) if has_boxes else (32, 32)
        config.resolved["data"]["size"] = list(inputs.size)
    print(data_report(data, inputs.size))
    if not has_boxes:
        raise DataError(f"There is no box to train on in {data.split_names[0]!r}. See data.train.")
    model = _build_model(config, chosen, data, inputs.size)
    samples = _TrainingDataset(data.train, data.classes, inputs.size, augmentation, encoder)
    can_score = any((~image.difficult & ~image.crowd).any() for image in data.val)
    unscored = "" if can_score else ". No box is held out, so the run is not scored"
    detector, seed = Detector(model, data.classes, inputs, chosen), config.resolved["seed"]
    return Training(
        model,
        nt.data.Loader(samples, inputs.batch_size, True, seed=seed, workers=inputs.workers),
        loss,
        f"CenterNet {chosen.name}, {inputs.size[1]} by {inputs.size[0]}{unscored}",
        Validation(detector, data.val) if can_score else None,
        # mAP@0.5 can reach 1 while the boxes are still loose.
        best_metric=COCO_METRIC if may_choose_checkpoint(data.split_names[1]) else None,
        plateau_metric=MAP_METRIC,
        higher_is_better=(MAP_METRIC, COCO_METRIC, "AP/"),
        record={"classes": data.classes, "category_ids": dict(data.category_ids)},
        trained_on=trained_on,
        held_out=fingerprints(data.val),
        groups=_SLOW_OFFSETS if chosen.name.endswith("dcnv2") else {},
        files={"data_report.txt": data_report(data, inputs.size, in_full=True)},
        hooks=[SplitByName()] if by_name else [],
    )


def _build_loss(config: Config, backend: str) -> tuple[Any, Callable[..., Targets]]:
    """Return the loss, and what makes its targets."""
    given = config.get("loss", {})
    given = given if isinstance(given, dict) else {"name": given}
    weights = {key: value for key, value in given.items() if value is not None}
    with config.blaming("loss"):
        name = pop_name(weights, "gluoncv", _LOSSES)
    config.resolved["loss"] = {"name": name}
    build, encoder = _LOSSES[name]
    return config.build("loss", build, weights, {"backend": backend}), encoder


def _build_model(
    config: Config, chosen: settings.ModelSettings, data: DetectionData, size: tuple[int, int]
) -> Any:
    backend, seed = config.backend(), config.resolved["seed"]
    model = build_model(data.classes, chosen.name, backend=backend)
    initial_weights.initialise(model, seed, box_sizes(data.train, size))
    with config.blaming("model"):
        if chosen.weights:
            print(printable(initial_weights.load_pretrained(model, data.classes, chosen.weights)))
        elif chosen.backbone:
            print(printable(initial_weights.load_backbone(model, chosen.backbone)))
    if chosen.frozen_stages and (chosen.weights or chosen.backbone):
        for index in range(_STEM_LAYERS + chosen.frozen_stages):
            nt.freeze_module(model.base_network.base_network[index])
    return model
