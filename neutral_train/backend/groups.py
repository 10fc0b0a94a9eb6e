"""Sorts parameters into an optimizer spec's groups, in the same way for every backend."""

from collections.abc import Mapping
from fnmatch import fnmatchcase
from typing import NamedTuple

from neutral_train.backend.contracts import Parameter
from neutral_train.backend.weight_names import common_name, role_of
from neutral_train.optim import OptimizerSpec
from neutral_train.utils.checks import BadArgument, listing, suggestion

_NORMS = ":norm"


class Group(NamedTuple):
    names: list[str]
    lr: float
    weight_decay: float


def parameter_groups(spec: OptimizerSpec, parameters: Mapping[str, Parameter]) -> list[Group]:
    """The first group always has the spec's own settings, even if no parameter is left in it."""
    default = (float(spec.lr), float(getattr(spec, "weight_decay", 0)))
    names_by_settings: dict[tuple[float, float], list[str]] = {default: []}
    unmatched = dict.fromkeys(pattern for pattern in spec.groups if pattern != _NORMS)
    for name, parameter in parameters.items():
        lr, weight_decay = default
        for pattern, settings in spec.groups.items():
            if _matches(str(pattern), name, parameter):
                unmatched.pop(pattern, None)
                lr = settings.get("lr", lr) * settings.get("lr_mult", 1)
                weight_decay = settings.get("weight_decay", weight_decay)
        names_by_settings.setdefault((float(lr), float(weight_decay)), []).append(name)
    for pattern in unmatched:
        modules = {name.partition(".")[0] for name in parameters}
        raise BadArgument(
            f"The group {pattern!r} matches no parameter. The names are {listing(parameters)}."
            + suggestion(str(pattern).removesuffix(".*"), [*modules, _NORMS, "*.bias"]),
            "groups",
        )
    return [Group(names, *settings) for settings, names in names_by_settings.items()]


def _matches(pattern: str, name: str, parameter: Parameter) -> bool:
    if pattern == _NORMS:
        return parameter.is_norm
    spellings = {name, common_name(name)} if parameter.is_norm else {name}
    if parameter.is_norm:  # Its weight and bias may be asked for as gamma and beta.
        path, dot, last = name.rpartition(".")
        spellings |= {path + dot + other for other in ("gamma", "beta") if role_of(other) == last}
    return any(
        fnmatchcase(spelling, pattern)
        or fnmatchcase(f".{spelling}", pattern)  # "*.bias" also means a bias at the top.
        or fnmatchcase(spelling, f"{pattern}.*")
        for spelling in spellings
    )
