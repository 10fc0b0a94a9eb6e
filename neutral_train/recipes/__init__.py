"""Tasks that run from a config file. A task of your own is written against these names."""

from neutral_train.recipes.config import Config
from neutral_train.recipes.onnx_graph import OnnxGraph
from neutral_train.recipes.saved_model import SavedModel
from neutral_train.recipes.task import Predictor, Scores, Task, Training

__all__ = ["Config", "OnnxGraph", "Predictor", "SavedModel", "Scores", "Task", "Training"]
