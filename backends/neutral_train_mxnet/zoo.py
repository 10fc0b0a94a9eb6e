"""GluonCV's models by name, with nothing downloaded."""

import inspect
from contextlib import ExitStack
from typing import Any
from unittest import mock

from neutral_train.backend.helpers import require, suggestion
from neutral_train.errors import UsageError

# Some builders fail without their backbone, and some unless they are told what not to load.
_WAYS_TO_BUILD: tuple[dict[str, bool], ...] = (
    {"pretrained_base": False},
    {},
    {"pretrained": False},
    {"pretrained_base": False},  # For a builder that hands its keywords on.
    {"use_kinetics_pretrain": False},
)


def _initialise(block: Any, *args: Any, **kwargs: Any) -> None:
    """In place of loading: some builders go on to use the backbone's arrays."""
    for parameter in block.collect_params().values():
        if parameter._data is None and not parameter._deferred_init:
            parameter.initialize()


def build(name: str, **options: Any) -> Any:
    zoo = require("gluoncv.model_zoo.model_zoo", "gluoncv", "A zoo name")
    if (builder := zoo._models.get(name.lower())) is None:
        raise UsageError(
            f"GluonCV's zoo has no model {name!r}.{suggestion(name, zoo._models)} For a model of "
            "your own, give file.py:function or package.module:function."
        )
    takes_it = "pretrained_base" in inspect.signature(builder).parameters
    with ExitStack() as patches:  # Many builders fetch a backbone, and offer no way to decline.
        for store in ("gluoncv.model_zoo", "mxnet.gluon.model_zoo"):
            patches.enter_context(mock.patch(f"{store}.model_store.get_model_file"))
        patches.enter_context(mock.patch("mxnet.gluon.Block.load_parameters", _initialise))
        errors = []
        for declining in _WAYS_TO_BUILD[not takes_it :]:
            try:
                return builder(**declining, **options)
            except Exception as error:
                errors.append(error)
    raise UsageError(
        f"GluonCV cannot build {name!r} from its name alone ({errors[0]}). Write a function "
        "that builds it, and give file.py:function."
    ) from errors[0]
