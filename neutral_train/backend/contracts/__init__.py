"""What a backend provides. Each role is documented here, once.

A backend knows its framework and nothing else: the core owns the order of a step, the walk over
batches and every policy. "Native" means an object of the framework's own, such as a tensor.
"""

from neutral_train.backend.contracts._arrays import Array, Arrays, Device, Shape
from neutral_train.backend.contracts._backend import Backend, Framework
from neutral_train.backend.contracts._data import LoaderParts
from neutral_train.backend.contracts._inspector import (
    Abstraction,
    Around,
    Description,
    Form,
    Inspector,
)
from neutral_train.backend.contracts._model import Model, Parameter, Precision, Statistics
from neutral_train.backend.contracts._optimizer import Clock, Optimizer, Rates, Reading
from neutral_train.backend.contracts._parallel import Communicator, GradSync
from neutral_train.backend.contracts._scoring import Reduction, StatefulMetric

__all__ = [
    "Abstraction",
    "Around",
    "Array",
    "Arrays",
    "Backend",
    "Clock",
    "Communicator",
    "Description",
    "Device",
    "Form",
    "Framework",
    "GradSync",
    "Inspector",
    "LoaderParts",
    "Model",
    "Optimizer",
    "Parameter",
    "Precision",
    "Rates",
    "Reading",
    "Reduction",
    "Shape",
    "StatefulMetric",
    "Statistics",
]
