"""Reads the sections of a config that describe a detector and its data."""

from dataclasses import dataclass
from typing import Any

from neutral_train.recipes.centernet import _short_name
from neutral_train.recipes.centernet.boxes import DetectionData
from neutral_train.recipes.centernet.formats import FORMATS
from neutral_train.recipes.centernet.inputs import BoxAugmentation, check_size
from neutral_train.recipes.centernet.reading import read_folder
from neutral_train.recipes.centernet.shapes import generate_shapes
from neutral_train.recipes.config import Config
from neutral_train.recipes.images import AUTO
from neutral_train.recipes.parts import absolute, field_names, pop_name
from neutral_train.utils.checks import BadArgument, check_bool, check_int, check_number

_FORMATS = dict.fromkeys(("auto", *FORMATS, "shapes"))
_STAGES = 4  # Of a ResNet.


@dataclass
class ModelSettings:
    name: str = "resnet18_v1b"
    backbone: str | None = None
    weights: str | None = None
    frozen_stages: int = 0
    top_k: int = 100
    nms: float = 0.5
    flip_test: bool = False
    shift_test: bool = False

    def __post_init__(self) -> None:
        self.name = _short_name(self.name)
        self.frozen_stages = check_int("frozen_stages", self.frozen_stages)
        if self.frozen_stages > _STAGES:
            raise BadArgument(f"frozen_stages must be from 0 to {_STAGES}.", "frozen_stages")
        self.top_k = check_int("top_k", self.top_k, 1)
        self.nms = check_number("nms", self.nms)
        self.flip_test = check_bool("flip_test", self.flip_test)
        self.shift_test = check_bool("shift_test", self.shift_test)


@dataclass
class InputSettings:
    size: Any = 512
    batch_size: int = 4
    workers: int = 0

    def __post_init__(self) -> None:
        self.size = self.size if self.size == AUTO else check_size(self.size)
        self.batch_size = check_int("batch_size", self.batch_size, 1)
        self.workers = check_int("workers", self.workers)


def read_model_settings(config: Config, trains_on_flips: bool = False) -> ModelSettings:
    settings = {"flip_test": trains_on_flips, **config.section("model")}
    for key in settings.keys() & {"backbone", "weights"}:
        settings[key] = absolute(settings[key])
    return config.build("model", ModelSettings, settings, also_known=())


def read_data(config: Config, by_name: bool) -> DetectionData:
    others = field_names(InputSettings, BoxAugmentation)
    settings = {key: value for key, value in config.section("data").items() if key not in others}
    with config.blaming("data"):
        name = pop_name(settings, "auto", _FORMATS)
        config.resolved.setdefault("data", {})["name"] = name
        if name == "shapes" or (name == "auto" and "root" not in settings):
            known = ["name", "root", *others]
            return config.build("data", generate_shapes, settings, also_known=known)
        if settings.get("root") == "":
            raise BadArgument("root is empty. Give the folder of labelled images.", "root")
    if "root" in settings:
        settings["root"] = absolute(settings["root"])
    fixed = {"kind": name, "by_name": by_name}
    return config.build("data", read_folder, settings, also_known=["name", *others], fixed=fixed)
