"""Wraps a Trainer's optimizers, and names what belongs to each."""

from collections.abc import Iterator, Sequence
from functools import cache
from typing import Any

from neutral_train.backend.contracts import Backend, Model, Optimizer
from neutral_train.optim import OptimizerSpec
from neutral_train.utils.checks import BadArgument, listing


def is_list(argument: object) -> bool:
    return isinstance(argument, (list, tuple))


def build_optimizers(backend: Backend, model: Model, given: Any) -> list[Optimizer]:
    if not is_list(given):
        return [backend.optimizer(given, model)]
    if not given:
        raise BadArgument("optimizer is an empty list.", "optimizer")
    if len(given) > 1 and any(isinstance(each, OptimizerSpec) for each in given):
        raise BadArgument(
            "A spec from nt.optim trains the whole model, so it cannot be one of several "
            "optimizers. Give it `groups`, or use the framework's own, each on its part.",
            "optimizer",
        )
    optimizers = [backend.optimizer(each, model) for each in given]
    if len(optimizers) > 1:
        _refuse_shared_parameters(optimizers, model)
    return optimizers


def _refuse_shared_parameters(optimizers: Sequence[Optimizer], model: Model) -> None:
    names = {id(parameter.native): name for name, parameter in model.parameters().items()}
    owners: dict[int, int] = {}
    for number, optimizer in enumerate(optimizers):
        if shared := [id(p) for p in optimizer.parameters() if id(p) in owners]:
            which = listing([names.get(each, "a parameter outside the model") for each in shared])
            raise BadArgument(
                f"Optimizers {owners[shared[0]]} and {number} both hold {which}. Give each "
                "parameter to one of them.",
                "optimizer",
            )
        owners.update(dict.fromkeys(map(id, optimizer.parameters()), number))


def named_rates(optimizers: Sequence[Optimizer]) -> Iterator[tuple[str, float]]:
    for number, optimizer in enumerate(optimizers):
        for group, rate in enumerate(optimizer.rates.get_rates()):
            yield metric_name("lr", number, group), rate


@cache
def metric_name(name: str, optimizer: int, group: int = 0) -> str:
    return name + f"/optimizer{optimizer}" * bool(optimizer) + f"/group{group}" * bool(group)
