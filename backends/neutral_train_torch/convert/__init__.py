"""Builds PyTorch modules from MXNet graphs. `rule` adds an operator of your own."""

from neutral_train_torch.convert.operator import Operator, Unsupported, rule
from neutral_train_torch.convert.program import Value

__all__ = ["Operator", "Unsupported", "Value", "rule"]
