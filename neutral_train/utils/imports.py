"""Optional imports."""

import importlib
from types import ModuleType

from neutral_train.errors import MissingDependencyError


def install_command(extra: str) -> str:
    return f'run `pip install ".[{extra}]"` in the neutral_train source folder'


def require(module: str, extra: str, purpose: str) -> ModuleType:
    try:
        return importlib.import_module(module)
    except ImportError as error:
        message = f"{purpose} needs {module.partition('.')[0]}: {install_command(extra)}."
        raise MissingDependencyError(message) from error
