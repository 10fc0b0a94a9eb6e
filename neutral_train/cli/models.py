"""Models and shapes as the command line names them."""

import argparse
import inspect
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from neutral_train.backend.registry import backend_of, frameworks
from neutral_train.errors import DataError, UsageError
from neutral_train.recipes.user_code import import_callable

MODEL_HELP = "file.py:name or package.module:name, for a function or a model; or a GluonCV zoo name"
SAVED_HELP = f"NAME-symbol.json; or {MODEL_HELP}"
NOTHING_TO_CUT = "--output names a layer to end a symbol file's graph at, but no model is one."


def add_output_argument(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--output",
        action="append",
        metavar="NAME",
        help="end a symbol file's graph at this layer; repeat it for several outputs",
    )


def saved_model(
    name: str, weights: str | None, outputs: Sequence[str] | None, needs_weights: bool = True
) -> Any:
    """Load a model from files that hold its graph too. Return None if `name` is something else."""
    loaded = (
        each.saved_model(name, weights, outputs, needs_weights) for each in frameworks().values()
    )
    return next((model for model in loaded if model is not None), None)


def build_model(name: str) -> Any:
    known = frameworks()
    if ":" in name or name.endswith(".py"):
        found = import_callable(name, Path.cwd())
        if not isinstance(found, type) and backend_of(found) is not None:
            return found
        try:
            inspect.signature(found).bind()
        except TypeError as error:
            raise UsageError(
                f"{name} needs arguments ({error}). Name a function that builds it with none."
            ) from None
        return found()
    for framework in known.values():
        if (model := framework.zoo_model(name)) is not None:
            return model
    raise UsageError(f"There is no model {name!r}. Give {MODEL_HELP}.")


def parse_shape(text: str) -> tuple[int, ...]:
    if not re.fullmatch(r"[(\[]?[0-9]+(\s*[x,]\s*[0-9]+)*,?[)\]]?", text.strip()):
        raise UsageError(f"A shape looks like 1x3x224x224, not {text!r}.")
    return tuple(map(int, re.findall("[0-9]+", text)))


def parse_input(text: str) -> Any:
    """Return a shape, or the array in a .npy file."""
    if not text.endswith(".npy"):
        return parse_shape(text)
    try:
        return np.load(text, allow_pickle=False)
    except (OSError, ValueError, EOFError) as error:
        raise DataError(f"Cannot read an array from {text}: {error}") from error
