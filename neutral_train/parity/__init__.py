"""Moves weights between twin models, and finds the first place where they differ."""

from neutral_train.parity.comparison import compare
from neutral_train.parity.recording import record
from neutral_train.parity.report import Divergence, Measurement, Report
from neutral_train.parity.weight_transfer import transfer
from neutral_train.weights.weight_map import WeightMap

__all__ = ["Divergence", "Measurement", "Report", "WeightMap", "compare", "record", "transfer"]
