"""Optional imports."""

import importlib
from types import ModuleType

from neutral_train.errors import MissingDependencyError


def install_command(extra: str) -> str:
    """Say how to install the package's `extra`, as a phrase for an error."""
    return f'run `pip install ".[{extra}]"` in the neutral_train source folder'


def require(module: str, extra: str, purpose: str) -> ModuleType:
    """Import `module`, or say that `purpose` needs it and that `extra` brings it."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        message = f"{purpose} needs {module.partition('.')[0]}: {install_command(extra)}."
        raise MissingDependencyError(message) from error
