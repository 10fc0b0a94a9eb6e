"""Parts that every backend needs for the specs in `nt.optim`."""

from neutral_train.backend.groups import Group, parameter_groups
from neutral_train.backend.listed_rates import ListedRates

__all__ = ["Group", "ListedRates", "parameter_groups"]
