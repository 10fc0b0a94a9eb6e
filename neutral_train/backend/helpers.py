"""All that a backend may import from the core, beside `contracts`, `errors` and `optim`.

With these, backends group parameters, check shapes, name devices and word errors in the same way.
"""

from collections.abc import Hashable, Iterable, Mapping, Sequence
from fnmatch import fnmatchcase
from typing import NamedTuple, TypeVar

from neutral_train.backend.contracts import Parameter, Rates
from neutral_train.backend.devices import parse_device
from neutral_train.backend.loss_shapes import (
    IGNORED_LABEL,
    check_labels,
    check_same_shape,
    label_shape,
)
from neutral_train.backend.patching import attribute, remembered
from neutral_train.backend.weight_names import common_name, role_of
from neutral_train.optim import OptimizerSpec
from neutral_train.utils.checks import BadArgument, listing, suggestion, type_name
from neutral_train.utils.cores import cores_for_this_rank
from neutral_train.utils.import_hooks import around_import, when_imported
from neutral_train.utils.imports import install_command, require
from neutral_train.utils.nested import leaves, map_leaves
from neutral_train.utils.ports import free_port
from neutral_train.utils.seeds import derive_seed

__all__ = [
    "IGNORED_LABEL",
    "BadArgument",
    "Group",
    "ListedRates",
    "around_import",
    "attribute",
    "check_labels",
    "check_same_shape",
    "cores_for_this_rank",
    "derive_seed",
    "free_port",
    "in_buckets",
    "install_command",
    "label_shape",
    "leaves",
    "listing",
    "map_leaves",
    "name_extra_parameters",
    "parameter_groups",
    "parse_device",
    "remembered",
    "require",
    "suggestion",
    "type_name",
    "when_imported",
]

Item = TypeVar("Item")

_NORMS = ":norm"
_BUCKET_ELEMENTS = 2**23  # 32 MB of float32.


class Group(NamedTuple):
    """Parameters that share their optimizer settings.

    Args:
        names: Their structural names.
        lr: Their base learning rate.
        weight_decay: Their weight decay.
    """

    names: list[str]
    lr: float
    weight_decay: float


def parameter_groups(spec: OptimizerSpec, parameters: Mapping[str, Parameter]) -> list[Group]:
    """Sort parameters into a spec's groups.

    The first group always has the spec's own settings, even if no parameter is left in it.

    Args:
        spec: One of `nt.optim`.
        parameters: What `Model.parameters` returns.

    Example:
        >>> from neutral_train.optim import SGD
        >>> named = dict.fromkeys(["fc.weight", "fc.bias"], Parameter(None, True, False))
        >>> spec = SGD(0.1, groups={"*.bias": {"lr_mult": 2}})
        >>> [(group.names, group.lr) for group in parameter_groups(spec, named)]
        [(['fc.weight'], 0.1), (['fc.bias'], 0.2)]
    """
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


class ListedRates(Rates):
    """Learning rates in a plain list, for an optimizer that keeps none of its own.

    Args:
        native: What the user sees as `trainer.optimizer`.
        rates: The first rate of each group.
    """

    def __init__(self, native: object, rates: Sequence[float]) -> None:
        self.native = native
        self._rates = list(rates)

    def get_rates(self) -> list[float]:
        return list(self._rates)

    def set_rates(self, rates: Sequence[float]) -> None:
        self._rates = list(rates)


def in_buckets(entries: Iterable[tuple[Item, Hashable, int]]) -> list[list[Item]]:
    """Group arrays, so that one collective serves many. A bucket holds one kind, in order.

    Args:
        entries: For each array: what to put in the bucket, its kind (such as its type and device),
            and its number of elements.
    """
    buckets: list[list[Item]] = []
    filling: dict[Hashable, tuple[list[Item], int]] = {}
    for item, kind, size in entries:
        bucket, filled = filling.get(kind, ([], 0))
        if not bucket or filled + size > _BUCKET_ELEMENTS:
            bucket, filled = [], 0
            buckets.append(bucket)
        bucket.append(item)
        filling[kind] = (bucket, filled + size)
    return buckets


def name_extra_parameters(parameters: Iterable[Item]) -> dict[str, Item]:
    """Name, as checkpoints do, the parameters that an optimizer has and the model lacks.

    Args:
        parameters: Native parameters, such as those of a loss, in the optimizer's order.
    """
    return {f"(outside the model) {n}": parameter for n, parameter in enumerate(parameters)}
