"""What a checkpoint holds about its detector, so that it can be used without the config."""

from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

import neutral_train as nt
from neutral_train.backend.registry import frameworks, get_backend, wrap_model
from neutral_train.config.yaml_file import Document
from neutral_train.errors import CheckpointError
from neutral_train.recipes.centernet import build_model, settings
from neutral_train.recipes.centernet.boxes import DetectionData
from neutral_train.recipes.centernet.detector import Detector
from neutral_train.recipes.centernet.reading import check_classes
from neutral_train.recipes.config import Config
from neutral_train.recipes.holdout import SplitByName
from neutral_train.recipes.parts import choose_backend
from neutral_train.utils.checks import listing

_VERSION = 2  # Version 1 holds data.root, and no `trained_on`.
_MODEL_KEYS = ("name", "top_k", "nms", "flip_test")


class DetectorRecord(nt.HookBase):
    """The class's name is its key in checkpoints.

    Checkpoints get shared, so it holds no path. `trained_on` has the images' fingerprints.
    """

    def __init__(
        self, resolved: Mapping[str, Any], data: DetectionData, trained_on: Collection[int]
    ) -> None:
        self._state: dict[str, Any] = {
            "version": _VERSION,
            "model": {key: resolved["model"][key] for key in _MODEL_KEYS},
            "data": {key: value for key, value in resolved["data"].items() if key != "root"},
            "classes": data.classes,
            "category_ids": dict(data.category_ids),
            "trained_on": np.array(sorted(trained_on), np.int64),
        }

    def state_dict(self) -> dict[str, Any]:
        return self._state

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        if state["classes"] != self._state["classes"]:
            raise CheckpointError(
                f"it was trained on the classes {listing(state['classes'])}, and this data has "
                f"{listing(self._state['classes'])}"
            )


class LoadedDetector(NamedTuple):
    """A detector from a file, with the settings and the record that came with it."""

    detector: Detector
    config: Config
    category_ids: dict[str, Any]
    path: Path
    record: dict[str, Any]  # Empty for bare weights.
    split_by_name: bool


def load_detector(source: str, overrides: Sequence[str], device: str) -> LoadedDetector:
    """`source` is a checkpoint, a run's folder, or bare weights with `data.classes` given."""
    path = Path(source).expanduser()
    names_classes = any(override.startswith("data.classes=") for override in overrides)
    may_be_bare = path.is_file() and (names_classes or path.suffix != ".safetensors")
    checkpoint, record = read_record(path, may_be_bare)
    path = checkpoint.path if checkpoint else path
    sections = {name: record.get(name, {}) for name in ("model", "data")}
    config = Config(Document(str(path), sections), overrides)
    for section in ("optimizer", "schedule", "trainer"):
        if config.section(section):
            raise config.error((section,), "only model and data settings apply here.")
    classes = config.section("data").get("classes", record.get("classes"))
    if classes is None:
        raise CheckpointError(
            f"{path} is no checkpoint of the CenterNet recipe. For a CenterNet's bare weights, add "
            "what they lack: data.classes=[cat,dog] model.name=resnet18_v1b data.size=512."
        )
    with config.blaming("data"):
        classes = check_classes(classes)
    if record and classes != record["classes"]:
        raise config.error(("data", "classes"), f"{path} has the classes {record['classes']}.")
    model_settings = settings.read_model_settings(config)
    inputs = settings.from_data_section(config, settings.InputSettings)
    with config.blaming():
        written_by = checkpoint and checkpoint.backend
        preferred = sorted(frameworks(), key=lambda name: name != written_by)
        backend = choose_backend(config.get("backend"), preferred)
    model = build_model(classes, model_settings.name, backend=backend)
    nt.load_weights(model, path, strict=True)
    wrap_model(model).move_to(get_backend(backend).arrays.resolve_device(device))
    detector = Detector(model, classes, inputs, model_settings)
    by_name = checkpoint is None or SplitByName.__name__ in checkpoint.hooks
    return LoadedDetector(detector, config, record.get("category_ids", {}), path, record, by_name)


def read_record(path: Path, may_be_bare: bool) -> tuple[nt.SavedRun | None, dict[str, Any]]:
    """Return the checkpoint and its DetectorRecord's state. Bare weights have neither."""
    try:
        checkpoint = nt.read_checkpoint(path)
    except CheckpointError:
        if not may_be_bare:
            raise
        return None, {}  # `load_weights` reads it, or says what is wrong with it.
    record = checkpoint.hooks.get(DetectorRecord.__name__, {})
    if record.get("version", _VERSION) > _VERSION:
        raise CheckpointError(f"{checkpoint.path} is from a later release. Upgrade neutral_train.")
    return checkpoint, record
