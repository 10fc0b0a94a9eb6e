"""What a backend provides. Each role is documented here, once.

A backend knows its framework and nothing else: the core owns the order of a step, the walk over
batches and every policy. "Native" means an object of the framework's own, such as a tensor.
"""

from neutral_train.backend.contracts.arrays import Array, Arrays, Device, Shape, Shard
from neutral_train.backend.contracts.backend import Backend, Framework
from neutral_train.backend.contracts.data import LoaderParts
from neutral_train.backend.contracts.inspector import (
    Abstraction,
    Around,
    Description,
    Form,
    GraphLayer,
    Inspector,
)
from neutral_train.backend.contracts.model import Model, Parameter, Precision, Statistics
from neutral_train.backend.contracts.optimizer import Clock, Optimizer, Rates, Reading
from neutral_train.backend.contracts.parallel import Communicator, GradSync
from neutral_train.backend.contracts.scoring import Reduction, StatefulMetric
from neutral_train.backend.contracts.transport import Connector, Transport
from neutral_train.utils.launchers import Launch

__all__ = [
    "Abstraction",
    "Around",
    "Array",
    "Arrays",
    "Backend",
    "Clock",
    "Communicator",
    "Connector",
    "Description",
    "Device",
    "Form",
    "Framework",
    "GradSync",
    "GraphLayer",
    "Inspector",
    "Launch",
    "LoaderParts",
    "Model",
    "Optimizer",
    "Parameter",
    "Precision",
    "Rates",
    "Reading",
    "Reduction",
    "Shape",
    "Shard",
    "StatefulMetric",
    "Statistics",
    "Transport",
]
