"""Describes a Trainer's arguments for people and trackers, in the sections of a recipe's config.

The experiment's record is another thing: it holds digests, for telling runs apart.
"""

import enum
import inspect
from argparse import Namespace
from collections import Counter
from collections.abc import Mapping, Sequence
from contextlib import suppress
from datetime import timedelta
from functools import partial
from os import PathLike
from typing import Any

import numpy as np

from neutral_train.backend.contracts import Optimizer
from neutral_train.config.argument_values import masked, to_plain
from neutral_train.data.description import loader_parts, wrapped_loaders
from neutral_train.engine.state import RunState
from neutral_train.lr_scheduler import LRWarmupScheduler
from neutral_train.optim import OptimizerSpec

_VERSION = 1
_MOST_ITEMS = 64  # More is data, such as a vocabulary.
_LONGEST_TEXT = 500
_DEEPEST = 3
_IN_OTHER_SECTIONS = ("model", "optimizer", "lr_scheduler", "data_loader", "loss_fn", "seed")
_LIMITS = ("max_epochs", "max_iters", "max_updates")
_NO_SETTINGS = ("self", "optimizer", "last_epoch", "verbose", "prefix", "params", "args", "kwargs")
_FINGERPRINTS = ("size", "shapes", "lr_mult and wd_mult")  # Of `Backend.optimizer_settings`.


def describe_run(state: RunState, schedulers: Sequence[LRWarmupScheduler]) -> dict[str, Any]:
    """Call it before anything is loaded or trained: a schedule moves its own attributes."""
    arguments = state.arguments
    given = arguments["optimizer"]
    given = given if isinstance(given, (list, tuple)) else [given]
    optimizers = [
        _optimizer(state, each, own, scheduler._clock.base_rates)
        for each, own, scheduler in zip(given, state.optimizers, schedulers, strict=True)
    ]
    if (schedule := arguments["lr_scheduler"]) is None:
        schedule = state.optimizers[0].rates.attached_scheduler()
    trainer = {name: value for name, value in arguments.items() if name not in _IN_OTHER_SECTIONS}
    trainer["loggers"] = [type(logger).__name__ for logger in state.loggers]
    trainer["device"] = str(state.model.device)
    return {
        "version": _VERSION,
        "backend": state.backend.name,
        "world_size": state.strategy.world_size,
        "seed": _plain(arguments["seed"]),
        "model": _model(state.model.unwrapped),
        "data": _data(arguments["data_loader"], state.stream.length),
        "loss": _plain(arguments["loss_fn"]),
        "optimizer": optimizers[0] if len(optimizers) == 1 else optimizers,
        "schedule": _schedule(schedule),
        "trainer": {name: _plain(value) for name, value in trainer.items()},
    }


def present_settings(state: RunState) -> dict[str, Any]:
    """Return `state.settings` as plain values, with secrets masked and the limit as it is now."""
    settings: dict[str, Any] = to_plain(state.settings, _plain)
    if isinstance(trainer := settings.get("trainer"), dict):
        limits = {name: getattr(state.progress, name) for name in _LIMITS if name in trainer}
        if limits.get("max_updates"):  # The iterations follow from it.
            limits["max_iters"] = 0
        trainer.update(limits)
    return dict(masked(settings))


def _model(model: Any) -> dict[str, Any]:
    described = _object(model, 0)
    if isinstance(source := getattr(model, "name_or_path", None), str) and source:  # transformers'.
        described["name_or_path"] = source
    return described


def _schedule(schedule: Any) -> Any:
    if isinstance(schedule, (list, tuple)):
        return [_schedule(each) for each in schedule]
    return None if schedule is None else _object(schedule, 0)


def _data(loader: Any, length: int | None) -> dict[str, Any]:
    described: dict[str, Any] = {"loader": type(loader).__name__, "num_batches": length}
    parts = loader_parts(loader) or next(iter(wrapped_loaders(loader).values()), None)
    if parts is None or parts.dataset is loader:
        return described
    described["name"] = type(parts.dataset).__name__
    with suppress(TypeError, NotImplementedError):
        described["num_samples"] = len(parts.dataset if parts.indices is None else parts.indices)
    return described | {
        name: _plain(getattr(parts, name)) for name in ("batch_size", "shuffle", "drop_last")
    }


def _optimizer(state: RunState, given: Any, own: Optimizer, rates: list[float]) -> dict[str, Any]:
    if isinstance(given, OptimizerSpec):
        return _object(given, 0)
    settings = state.backend.optimizer_settings(own.native)
    groups = [value for value in settings.values() if isinstance(value, dict)]
    columns = {key: [group.get(key) for group in groups] for group in groups for key in group}
    columns |= {key: [value] for key, value in settings.items() if not isinstance(value, dict)}
    described: dict[str, Any] = {"name": own.kind}
    for key, values in ({"lr": rates} | columns).items():
        if key not in _FINGERPRINTS:  # One value for each parameter group, where those differ.
            plain = [_plain(value) for value in values]
            described[key] = plain[0] if all(each == plain[0] for each in plain) else plain
    return described


def _object(value: Any, depth: int) -> dict[str, Any]:
    """Its settings are the attributes that are named after its constructor's arguments."""
    described, own = {"name": type(value).__name__}, getattr(value, "__dict__", {})
    for kind in type(value).__mro__:
        if inspect.isfunction(constructor := vars(kind).get("__init__")):
            for name in inspect.signature(constructor).parameters:
                # PyTorch keeps `min_lr` as `min_lrs`, with one for each group.
                kept = [own[each] for each in (name, f"_{name}", f"{name}s") if each in own]
                if kept and name not in _NO_SETTINGS:
                    described.setdefault(name, _plain(kept[0], depth + 1))
    return described


def _plain(value: Any, depth: int = 0) -> Any:
    """Like `to_plain`, for any object: its `repr` may hold an address, or a whole data set."""
    if value is None or isinstance(value, (int, float, enum.Enum, np.number, np.bool_, PathLike)):
        return to_plain(value)
    if isinstance(value, timedelta):
        return value.total_seconds()
    if isinstance(value, str):
        return str(value) if len(value) <= _LONGEST_TEXT else f"{len(value)} characters"
    if isinstance(value, type) or inspect.isroutine(value):
        return getattr(value, "__qualname__", "function")
    if isinstance(value, partial):
        return {"name": _plain(value.func, depth + 1), **_items(value.keywords, depth)}
    if depth > _DEEPEST:
        return type(value).__name__
    if isinstance(value, Counter):  # As PyTorch keeps a schedule's milestones.
        value = list(value.elements())
    if isinstance(value, Namespace):
        value = vars(value)
    if isinstance(value, (Mapping, list, tuple, set, frozenset)):
        if len(value) > _MOST_ITEMS:
            return f"{len(value)} items"
        if isinstance(value, Mapping):
            return _items(value, depth)
        items = [_plain(item, depth + 1) for item in value]
        return items if isinstance(value, (list, tuple)) else sorted(items, key=str)
    described = _object(value, depth)
    return described if len(described) > 1 else described["name"]


def _items(mapping: Mapping[Any, Any], depth: int) -> dict[str, Any]:
    return {str(_plain(key, depth + 1)): _plain(item, depth + 1) for key, item in mapping.items()}
