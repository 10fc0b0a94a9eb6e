"""What a task gives to the commands `train`, `evaluate`, `predict` and `export`."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from PIL.Image import Image

from neutral_train.errors import UsageError
from neutral_train.hooks import HookBase
from neutral_train.recipes.config import Config
from neutral_train.recipes.onnx_graph import OnnxGraph
from neutral_train.recipes.saved_model import RECORD_KEY, SavedModel


@dataclass
class Scores:
    """How a model does on held-out data.

    Args:
        values: Training logs them, and `evaluate --json` saves them.
        text: The same for a reader.
        pictures: By name. They are logged, and saved as NAME.png.
    """

    values: Mapping[str, Any]
    text: str
    pictures: Mapping[str, Image] = field(default_factory=dict)


@dataclass
class Training:
    """The parts of a run that depend on the task. The config's other sections give the rest.

    Args:
        model: Of either framework.
        loader: The training batches. It must have a length.
        loss: As the Trainer's `loss_fn`.
        description: One line, printed before training.
        validate: Scores the model on held-out data. Every rank calls it.
        best_metric: The score that chooses the best checkpoint. None keeps no best.
        plateau_metric: What a plateau schedule watches, unless it names a metric.
        higher_is_better: How the names begin of the scores that should rise. Others should fall.
        record: What `Task.load` needs beside the settings, such as "classes". Checkpoints hold it.
        trained_on: A checksum of each training image, below 2**63.
        held_out: The same for the held-out ones. A resume that would score one that has been
            trained on is refused.
        groups: Parameter groups for the optimizer, under those of the config.
        files: Texts to save in the run's folder, by file name.
        hooks: Registered with the Trainer.
    """

    model: Any
    loader: Any
    loss: Any
    description: str
    validate: Callable[[], Scores] | None = None
    best_metric: str | None = None
    plateau_metric: str = "total_loss"
    higher_is_better: tuple[str, ...] = ()
    record: Mapping[str, Any] = field(default_factory=dict)
    trained_on: Collection[int] = ()
    held_out: Collection[int] = ()
    groups: Mapping[str, Any] = field(default_factory=dict)
    files: Mapping[str, str] = field(default_factory=dict)
    hooks: Sequence[HookBase] = ()


class Predictor(ABC):
    """A trained model, with what it takes to use it.

    Attributes:
        about: Facts for the head of `predictions.json` and the ONNX file's metadata, such as the
            classes. A task that uses `--threshold` lists it here.
    """

    about: Mapping[str, Any] = {}

    @abstractmethod
    def evaluate(self) -> Scores:
        """Score the model on the data that its settings name."""

    @abstractmethod
    def predict(self, image: Image) -> dict[str, Any]:
        """Return an image's entry in `predictions.json`.

        Args:
            image: Upright, in RGB.
        """

    def draw(self, image: Image, prediction: Mapping[str, Any]) -> Image | None:
        """Return a picture of a prediction, or None if there is nothing to show.

        Args:
            image: What `predict` was given.
            prediction: What it returned.
        """
        return None

    def summarise(self, entries: Sequence[Mapping[str, Any]]) -> str:
        """Say what was found.

        Args:
            entries: What `predict` returned for each image, with the key "file" added.
        """
        return f"Predicted {len(entries)} images."

    def export(self, graph: OnnxGraph) -> None:
        """Write the steps of `predict` into an ONNX graph.

        Args:
            graph: An empty one.
        """
        raise UsageError("This task has no ONNX form. For the model alone, use nt.export_onnx.")


class Task(ABC):
    """A kind of problem. An entry point in the group "neutral_train.tasks" names an instance.

    Attributes:
        config_file: The config that `train NAME` uses and `init NAME` copies.
        record_key: The key of the task's record among a checkpoint's hooks.
    """

    config_file: Path
    record_key = RECORD_KEY

    @abstractmethod
    def prepare(self, config: Config) -> Training:
        """Read the data, and build the model and the loss.

        Args:
            config: Its sections `model`, `data` and `loss` are the task's to read.
        """

    @abstractmethod
    def load(self, saved: SavedModel) -> Predictor:
        """Build the model again, and fill it with `saved.load_into`.

        Args:
            saved: A checkpoint of this task, or bare weights with settings from the user.
        """
