"""What a checkpoint holds about its task, so that it can be used without the config."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

import neutral_train as nt
from neutral_train.backend.registry import backend_of_model, frameworks, wrap_model
from neutral_train.config.argument_values import MASK
from neutral_train.config.yaml_file import Document
from neutral_train.errors import CheckpointError
from neutral_train.recipes.class_lists import check_classes
from neutral_train.recipes.config import Config
from neutral_train.recipes.holdout import SplitByName
from neutral_train.recipes.user_code import is_import_path
from neutral_train.utils.checks import listing
from neutral_train.utils.nested import leaves

RECORD_KEY = "TaskRecord"
DETECTOR_KEY = "DetectorRecord"  # From before there were tasks. Such a record may name none.
_VERSION = 2  # Version 1 holds data.root, and no `trained_on`.
_DEFAULT_TASK = "centernet"  # Also of bare weights.
_SECTIONS = ("model", "data")
_ONLY_FOR_TRAINING = ("backbone", "weights", "root")


class TaskRecord(nt.HookBase):
    """Checkpoints get shared, so it holds no path. It also keeps a resumed run's scores honest."""

    def __init__(
        self,
        key: str,
        resolved: Mapping[str, Any],
        facts: Mapping[str, Any],
        trained_on: Collection[int],
        held_out: Collection[int],
    ) -> None:
        sections = {name: _shareable(resolved.get(name, {})) for name in _SECTIONS}
        self._key, self._unseen = key, set(held_out).difference(trained_on)
        self._state = {"version": _VERSION, "task": resolved["task"], **sections, **facts}
        self._state["trained_on"] = np.array(sorted(trained_on), np.int64)
        self._state["held_out"] = sum(held_out) % 2**63
        self.has_other_held_out = False  # Than the checkpoint that was loaded.

    @property
    def class_name(self) -> str:
        return self._key

    def state_dict(self) -> dict[str, Any]:
        return dict(self._state)

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        own = self._state
        if state.get("classes") != own.get("classes"):
            raise CheckpointError(
                f"it was trained on the classes {listing(state.get('classes', ()))}, and this "
                f"data has {listing(own.get('classes', ()))}"
            )
        trained_on = np.asarray(state.get("trained_on", ()), np.int64)
        before, now = (each["data"].get("holdout", 0) for each in (state, own))
        if self._unseen.intersection(trained_on.tolist()) or (not self._unseen and now > before):
            raise CheckpointError(
                "it was trained on images that are now held out, so their score would be too "
                "high. Keep its split, or start a new run from its weights"
            )
        own["trained_on"] = np.union1d(own["trained_on"], trained_on)
        self.has_other_held_out = state.get("held_out") != own["held_out"] or now != before


def _shareable(section: Mapping[str, Any]) -> dict[str, Any]:
    """A path, a secret or a name of the user's code becomes None, and must be given again."""
    is_own = _is_code(section.get("name"))
    kept = {
        key: None if key != "classes" and _is_private(value) else value
        for key, value in section.items()
        if is_own or key not in _ONLY_FOR_TRAINING
    }
    return kept | ({"name": None} if is_own else {})


def _is_private(value: Any) -> bool:
    texts = (each for each in leaves(value) if isinstance(each, str))
    return any(mark in text for text in texts for mark in ("/", "\\", MASK))


def _is_code(name: object) -> bool:
    return isinstance(name, dict) or is_import_path(name)


@dataclass
class SavedModel:
    """A checkpoint, or bare weights, as `Task.load` gets it.

    Args:
        path: The file.
        config: The run's `model` and `data` settings, under those of the command line. Paths are
            left out, and so are names of the user's code: a checkpoint never runs any.
        record: What `Training.record` held. Empty for bare weights.
        threshold: That of the command line, if any.
        device: Where `load_into` puts the model.
        checkpoint: The file's contents, unless it is bare weights.
    """

    path: Path
    config: Config
    record: Mapping[str, Any]
    threshold: float | None = None
    device: str = "auto"
    checkpoint: nt.SavedRun | None = None

    @property
    def split_by_name(self) -> bool:
        """Whether the run held images out by their names."""
        return self.checkpoint is None or SplitByName.__name__ in self.checkpoint.hooks

    def classes(self) -> list[str]:
        """Return the recorded names of the classes, or for bare weights `data.classes`."""
        recorded = self.record.get("classes")
        if (given := self.config.section("data").get("classes")) is None:
            return list(recorded or ())
        with self.config.blaming("data"):
            classes = check_classes(given)
        if recorded is not None and classes != recorded:
            raise self.config.error(("data", "classes"), f"{self.path} has the classes {recorded}.")
        return classes

    def load_into(self, model: Any) -> None:
        """Give a model the weights that the run's scores were of, and move it to the device.

        Args:
            model: Built as for training.
        """
        is_averaged = self.checkpoint is not None and bool(averages_in(self.checkpoint))
        nt.load_weights(model, self.path, strict=True, averaged=is_averaged)
        wrap_model(model).move_to(backend_of_model(model).arrays.resolve_device(self.device))

    def require_left_out(self, section: str) -> None:
        """Raise an error unless the user has given again what the checkpoint leaves out.

        That is done for "model" before a task sees it.

        Args:
            section: "model" or "data".
        """
        left_out = (key for key, value in self.record.get(section, {}).items() if value is None)
        if missing := [key for key in left_out if not self.config.is_overridden(section, key)]:
            words = (
                f"{section}.{k}={'FILE.py:FUNCTION' if k == 'name' else '...'}" for k in missing
            )
            raise CheckpointError(
                f"{self.path} runs no code, and holds no path or secret. Give these again, as for "
                f"training: {' '.join(words)}"
            )


def averages_in(checkpoint: nt.SavedRun) -> dict[str, Any]:
    return dict(checkpoint.hooks.get(nt.EMAHook.__name__, {}).get("averages", {}))


def open_saved(
    source: str, overrides: Sequence[str], device: str = "auto", threshold: float | None = None
) -> SavedModel:
    """`source` is a checkpoint, a run's folder, or bare weights with `data.classes` given."""
    path = Path(source).expanduser()
    names_classes = any(override.startswith("data.classes=") for override in overrides)
    may_be_bare = path.is_file() and (names_classes or path.suffix != ".safetensors")
    checkpoint, record = read_record(path, may_be_bare)
    path = checkpoint.path if checkpoint else path
    values = {name: dict(record.get(name, {})) for name in _SECTIONS}
    for section in values.values():
        if _is_code(section.get("name")):  # Only a forged file has this.
            del section["name"]
    task = record.get("task", _DEFAULT_TASK)
    config = Config(Document(str(path), {"task": task, **values}), overrides)
    written_by = checkpoint and checkpoint.backend
    config.preferred_backends = sorted(frameworks(), key=lambda name: name != written_by)
    for name in ("optimizer", "schedule", "trainer"):
        if config.section(name):
            raise config.error((name,), "only model and data settings apply here.")
    if record and config.get("task") != task:
        raise config.error(("task",), f"{path} is of the task {task}.")
    if not record and "classes" not in config.section("data"):
        raise CheckpointError(
            f"{path} is no checkpoint of `neutral-train train`, or is a classifier's of 0.1.0. Add "
            "what it lacks, as in data.classes=[cat,dog] model.name=resnet18_v1b data.size=512. "
            "Unless it is a CenterNet, add its task too, as in task=classification."
        )
    saved = SavedModel(path, config, record, threshold, device, checkpoint)
    saved.require_left_out("model")
    return saved


def read_record(path: Path, may_be_bare: bool) -> tuple[nt.SavedRun | None, dict[str, Any]]:
    """Return the checkpoint and its task's record. A run's folder gives its best, if it keeps one.

    Bare weights have neither.
    """
    folder = path / "checkpoints" if (path / "checkpoints").is_dir() else path
    best = folder / "best.safetensors"
    try:
        checkpoint = nt.read_checkpoint(path)
    except CheckpointError:
        if best.is_file():  # The others have been cleared away.
            return read_record(best, may_be_bare=False)
        if not may_be_bare:
            raise
        return None, {}  # `load_weights` reads it, or says what is wrong with it.
    record = checkpoint.hooks.get(RECORD_KEY) or checkpoint.hooks.get(DETECTOR_KEY, {})
    if record.get("version", _VERSION) > _VERSION:
        raise CheckpointError(f"{checkpoint.path} is from a later release. Upgrade neutral_train.")
    if record.get("keeps_best") and best.is_file():
        return read_record(best, may_be_bare=False)
    return checkpoint, record
