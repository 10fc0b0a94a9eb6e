"""Finds the installed tasks."""

from importlib.metadata import entry_points

from neutral_train.errors import MissingDependencyError, UsageError
from neutral_train.recipes.config import Config
from neutral_train.recipes.task import Task
from neutral_train.utils.checks import check_choice, type_name

ENTRY_POINT_GROUP = "neutral_train.tasks"
_DEFAULT = "classification"  # Of a config that names none.


def task_names() -> list[str]:
    if not (names := sorted(entry_points(group=ENTRY_POINT_GROUP).names)):
        raise MissingDependencyError("No task is registered. Install neutral_train again with pip.")
    return names


def get_task(name: object) -> Task:
    """Only this one is imported, so that a broken plugin spoils no other."""
    point = entry_points(group=ENTRY_POINT_GROUP)[check_choice("task", name, task_names())]
    if not isinstance(task := point.load(), Task):
        raise UsageError(f"{point.value} must be an instance of a Task, not {type_name(task)}.")
    return task


def task_of(config: Config) -> Task:
    name = config.resolved["task"] = config.get("task", _DEFAULT)
    with config.blaming():
        return get_task(name)
