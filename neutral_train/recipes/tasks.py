"""The tasks that a config may name."""

import importlib
from typing import Protocol, cast

from neutral_train.recipes.config import Config
from neutral_train.trainer import Trainer
from neutral_train.utils.checks import check_choice

_MODULES = {"classification": "classification", "centernet": "centernet.training"}


class Task(Protocol):
    def build(self, config: Config, default_name: str) -> Trainer: ...

    def outcome(self, trainer: Trainer) -> str | None:
        """Say how well the finished run did on held-out data."""


def task_of(config: Config) -> Task:
    with config.blaming():
        name = check_choice("task", config.get("task", "classification"), _MODULES)
    return cast(Task, importlib.import_module(f"neutral_train.recipes.{_MODULES[name]}"))
