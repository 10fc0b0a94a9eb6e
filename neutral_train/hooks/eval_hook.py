"""Evaluation during training."""

import logging
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from typing import Any

from neutral_train._checks import type_name
from neutral_train.engine._objective import RESERVED_NAMES
from neutral_train.errors import UsageError
from neutral_train.hooks._periodic import PeriodicHook

__all__ = ["EvalHook"]

_log = logging.getLogger("neutral_train")


class EvalHook(PeriodicHook):
    """Calls `eval_func()` in evaluation mode each period and at the end, and logs its dict.

    With a period of 0 it runs at the end only.
    """

    priority = 1

    def __init__(self, period: int, eval_func: Callable[[], Mapping[str, Any] | None]) -> None:
        super().__init__(period)
        if not callable(eval_func):
            raise UsageError(f"eval_func must be a function, not {type_name(eval_func)}.")
        self._eval_func = eval_func

    def _on_period(self) -> None:
        with ExitStack() as scopes:
            scopes.enter_context(self.trainer._model.evaluating())
            for hook in self.trainer._hooks:
                scopes.enter_context(hook._evaluation_scope())
            results = self._eval_func()
        if results is None:
            return
        if not isinstance(results, Mapping):
            raise UsageError(
                "eval_func must return a dict of metrics such as {'accuracy': 0.9}, or None, "
                f"not {type_name(results)}."
            )
        named = {self._free_name(str(name)): value for name, value in results.items()}
        self.log(smooth=False, **named)
        self.metric_storage._evaluation_names.update(dict.fromkeys(named))

    def _free_name(self, name: str) -> str:
        """A result named like a training loss would be averaged into that loss's curve."""
        if name not in self.metric_storage._loss_names and name not in RESERVED_NAMES:
            return name
        if f"eval_{name}" not in self.metric_storage:
            _log.warning("Training logs %r too, so the evaluation's is 'eval_%s'.", name, name)
        return f"eval_{name}"
