"""Builds PyTorch modules from MXNet graphs. `rule` adds an operator of your own."""

from neutral_train_convert.operator import Operator, Unsupported, rule
from neutral_train_convert.program import Value

__all__ = ["Operator", "Unsupported", "Value", "rule"]
