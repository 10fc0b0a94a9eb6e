"""Moves weights between twin models, and finds the first place where they differ."""

from neutral_train.parity._compare import compare
from neutral_train.parity._recording import record
from neutral_train.parity._report import Divergence, Measurement, Report
from neutral_train.parity._transfer import transfer
from neutral_train.weights._weight_map import WeightMap

__all__ = ["Divergence", "Measurement", "Report", "WeightMap", "compare", "record", "transfer"]
