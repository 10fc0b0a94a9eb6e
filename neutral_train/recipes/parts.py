"""Builds the parts that every task shares from a config: optimizer, schedule and Trainer."""

import dataclasses
import inspect
import math
import os
from collections.abc import Callable, Mapping
from typing import Any

from neutral_train import optim, schedules
from neutral_train.backend.registry import backend_of_model
from neutral_train.config.argument_values import masked, to_plain
from neutral_train.engine.progress import LIMITS
from neutral_train.errors import UsageError
from neutral_train.hooks import EMAHook, EvalHook, LRUpdateHook
from neutral_train.loggers import CSVLogger, Logger, MLflowLogger, WandbLogger
from neutral_train.recipes.config import Built, Config
from neutral_train.recipes.task import Training
from neutral_train.trainer import Trainer
from neutral_train.utils.checks import BadArgument, check_choice, check_int, check_number

_OPTIMIZERS = {
    name.lower(): getattr(optim, name) for name in optim.__all__ if name != "OptimizerSpec"
}
_SCHEDULES = {
    name.lower(): getattr(schedules, name) for name in schedules.__all__ if name != "Schedule"
}
_LOGGERS = {"csv": CSVLogger, "mlflow": MLflowLogger, "wandb": WandbLogger}
# The Trainer's arguments that other parts of the config supply.
_SUPPLIED = ("model", "optimizer", "lr_scheduler", "data_loader", "work_dir", "loss_fn", "seed")
_ONLY_IN_PYTHON = ("step_fn",)
_NOT_FOR_TRAINING = ("name", "top_k", "nms", "flip_test", "shift_test")
_LEAST_EMA_SPANS = 10  # In a run. A span is 1 / (1 - decay) updates.
_LENGTH_KEYS = {"cosine": "t_max", "polynomial": "total_iters"}


def pop_name(settings: dict[str, Any], default: str, known: Mapping[str, Any]) -> str:
    """Names are read leniently: "MultiStep" and "multi_step" are both "multistep"."""
    name = str(settings.pop("name", default))
    simplified = name.lower().replace("_", "").replace("-", "")
    return check_choice("name", simplified if simplified in known else name, known)


def field_names(*kinds: Any) -> list[str]:
    return [field.name for kind in kinds for field in dataclasses.fields(kind)]


def from_data_section(config: Config, kind: type[Built]) -> Built:
    """Build the dataclass `kind` from those keys of `data` that are its fields."""
    own = {key: value for key, value in config.section("data").items() if key in field_names(kind)}
    return config.build("data", kind, own)


def absolute(source: object) -> str:
    """A saved config must hold from any folder."""
    text = str(source)
    return text if text.startswith("hf:") else os.path.abspath(os.path.expanduser(text))


def build_trainer(
    config: Config, training: Training, evaluate: Callable[[], Mapping[str, float]] | None
) -> Trainer:
    model, loader = training.model, training.loader
    settings = config.section("trainer")
    parameters = inspect.signature(Trainer).parameters
    known = [name for name in parameters if name not in (*_SUPPLIED, *_ONLY_IN_PYTHON)]
    config.check_keys(("trainer",), settings, [*known, "eval_period", "ema", "min_updates"])
    with config.blaming("trainer"):
        ema = check_number("ema", settings.pop("ema", 0), below=1)
        every_epoch = _settle_length(settings, len(loader))
        _lengthen(settings, check_int("min_updates", settings.pop("min_updates", 0)), len(loader))
        eval_period = settings.pop("eval_period", None)
        eval_period = check_int("eval_period", every_epoch if eval_period is None else eval_period)
    optimizer = _build_optimizer(config, training)
    schedule, metric = _build_schedule(config, settings, len(loader), training)
    supplied = (model, optimizer, schedule, loader, config.resolved["work_dir"], training.loss)
    offered = dict(zip(_SUPPLIED, (*supplied, config.resolved["seed"]), strict=True))
    if config.resolved["backend"] != backend_of_model(model).name:
        offered["backend"] = config.resolved["backend"]
    named = settings.pop("loggers", [])
    named = named if isinstance(named, list) else [named]
    loggers = [_build_logger(config, entry) for entry in named]
    trainer = config.build("trainer", Trainer, settings, offered, fixed={"loggers": loggers})
    config.resolved["trainer"]["loggers"] = masked(to_plain(named))
    config.resolved["trainer"].update(eval_period=eval_period, ema=ema)
    trainer.run_state.declared_settings = _settings_of_model(config.resolved)
    trainer.run_state.settings, trainer.run_state.settings_file = config.resolved, "config.yaml"
    trainer.register_hook(LRUpdateHook(metric))
    if ema:  # In a short run, a slow average would hardly leave the initial weights.
        updates = _num_schedule_steps({**settings, "by_epoch": False}, len(loader))
        trainer.register_hook(EMAHook(min(ema, max(0, 1 - _LEAST_EMA_SPANS / updates))))
    if evaluate is not None:
        trainer.register_hook(EvalHook(eval_period, evaluate))
    return trainer


def _build_logger(config: Config, entry: Any) -> Logger:
    """`entry` is a logger's name, or `name` and its arguments."""
    options = dict(entry) if isinstance(entry, dict) else {"name": entry}
    try:
        kind = _LOGGERS[pop_name(options, "", _LOGGERS)]
        if kind is WandbLogger and "run_name" in options:  # Here `name` is the logger's.
            options["name"] = options.pop("run_name")
        logger: Logger = kind(**options)
    except (TypeError, UsageError) as error:
        raise config.error(("trainer", "loggers"), f"loggers: {error}") from None
    return logger


def _settings_of_model(resolved: Mapping[str, Any]) -> dict[str, Any]:
    """What the built model and loss may not show, such as the weights that it starts from."""
    sections = {name: resolved.get(name) for name in ("model", "loss")}
    return {
        f"{name}.{key}": os.path.basename(str(value))  # Checkpoints hold no path.
        for name, section in sections.items()
        if isinstance(section, Mapping)
        for key, value in section.items()
        if key not in _NOT_FOR_TRAINING
    }


def _settle_length(settings: dict[str, Any], epoch_len: int) -> int:
    """Return the length of an epoch, in the unit of the limit."""
    given = [name for name in LIMITS if check_int(name, settings.get(name, 0))]
    if len(given) > 1 or (not given and "max_epochs" in settings):
        raise BadArgument("set exactly one of max_epochs, max_iters and max_updates.", "max_epochs")
    settings.setdefault("max_epochs", 0 if given else 10)
    if settings["max_epochs"]:
        return 1
    if given == ["max_updates"]:
        epoch_len = math.ceil(epoch_len / _accumulate(settings))
    settings.setdefault("by_epoch", False)  # The Trainer's defaults suit epochs.
    settings.setdefault("checkpoint_period", epoch_len)
    return epoch_len


def _lengthen(settings: dict[str, Any], min_updates: int, epoch_len: int) -> None:
    """Give a small data set more epochs. Its periods grow alike, as each has a fixed cost."""
    wanted = math.ceil(min_updates / math.ceil(epoch_len / _accumulate(settings)))
    if 0 < (epochs := settings["max_epochs"]) < wanted:
        settings["max_epochs"] = wanted
        for name in ("eval_period", "checkpoint_period"):
            if period := check_int(name, settings.get(name, 1)):
                settings[name] = round(period * wanted / epochs)


def _accumulate(settings: Mapping[str, Any]) -> int:
    return check_int("accumulate", settings.get("accumulate", 1), 1)


def _build_optimizer(config: Config, training: Training) -> optim.OptimizerSpec:
    settings = config.section("optimizer")
    if training.groups and isinstance(groups := settings.get("groups", {}), dict):
        settings["groups"] = {**training.groups, **groups}
    with config.blaming("optimizer"):
        name = pop_name(settings, "adam", _OPTIMIZERS)
    config.resolved["optimizer"] = {"name": name}
    spec: optim.OptimizerSpec = config.build("optimizer", _OPTIMIZERS[name], settings)
    return spec


def _build_schedule(
    config: Config, trainer_settings: Mapping[str, Any], epoch_len: int, training: Training
) -> tuple[Any, str]:
    settings, metric = config.section("schedule"), training.plateau_metric
    with config.blaming("schedule"):
        name = pop_name(settings, "constant", _SCHEDULES)
    config.resolved["schedule"] = {"name": name}
    if name == "plateau":
        metric = config.resolved["schedule"]["metric"] = str(settings.pop("metric", metric))
        if metric.startswith(training.higher_is_better):
            settings.setdefault("mode", "max")
    if name in _LENGTH_KEYS:
        with config.blaming("trainer"):
            settings.setdefault(
                _LENGTH_KEYS[name], _num_schedule_steps(trainer_settings, epoch_len)
            )
    return config.build("schedule", _SCHEDULES[name], settings), metric


def _num_schedule_steps(settings: Mapping[str, Any], epoch_len: int) -> int:
    epochs, accumulate = settings["max_epochs"], _accumulate(settings)
    iters = settings.get("max_iters") or settings.get("max_updates", 0) * accumulate
    if settings.get("by_epoch", True):
        return int(epochs or math.ceil(iters / epoch_len))
    return int(math.ceil(iters / accumulate) or epochs * math.ceil(epoch_len / accumulate))
