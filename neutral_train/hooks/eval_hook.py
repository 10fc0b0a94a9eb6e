"""Evaluation during training."""

import logging
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from typing import Any

from neutral_train._checks import type_name
from neutral_train.backend._convert import to_float
from neutral_train.distributed._shares import counting_shares, weighted_means
from neutral_train.distributed._world import alone
from neutral_train.engine._objective import RESERVED_NAMES
from neutral_train.errors import UsageError
from neutral_train.hooks._periodic import PeriodicHook

__all__ = ["EvalHook"]

_log = logging.getLogger("neutral_train")


class EvalHook(PeriodicHook):
    """Calls `eval_func()` in evaluation mode each period and at the end, and logs its dict.

    With a period of 0 it runs at the end only. Results that differ between ranks are averaged.
    A hook that only some ranks have runs inside `nt.distributed.alone()`.
    """

    priority = 1
    _has_warned = False

    def __init__(self, period: int, eval_func: Callable[[], Mapping[str, Any] | None]) -> None:
        super().__init__(period)
        if not callable(eval_func):
            raise UsageError(f"eval_func must be a function, not {type_name(eval_func)}.")
        self._eval_func = eval_func

    def _on_period(self) -> None:
        ranks = self.trainer._ranks
        purpose = f"the evaluation after iteration {self.trainer.cur_iter}"
        together = ranks.world_size > 1 and ranks.are_all_at(purpose)
        with ExitStack() as scopes:
            shares = scopes.enter_context(counting_shares())
            if ranks.world_size > 1 and not together:
                scopes.enter_context(alone())
            scopes.enter_context(self.trainer._model.evaluating())
            for hook in self.trainer._hooks:
                scopes.enter_context(hook._evaluation_scope())
            results = self._checked(self._eval_func())
        if together:
            results = self._combine(ranks.exchange((results, sum(shares)), f"the end of {purpose}"))
        named = {self._free_name(name): value for name, value in results.items()}
        for name, value in named.items():
            self.metric_storage._record(name, value, self.trainer.cur_iter, smooth=False)
        self.metric_storage._evaluation_names.update(dict.fromkeys(named))

    def _combine(self, everyone: list[tuple[dict[str, float], int]]) -> dict[str, float]:
        by_rank, shares = [each for each, _ in everyone], [share for _, share in everyone]
        if shares[0] and not any(shares[1:]) and not any(by_rank[1:]) and not self._has_warned:
            self._has_warned = True
            _log.warning(
                "Only rank 0 evaluated, and its Loader gave it only its own share of the samples. "
                "Evaluate on every rank, or inside `with nt.distributed.alone():`."
            )
        return weighted_means(by_rank, shares)

    def _checked(self, results: Any) -> dict[str, float]:
        if results is None:
            return {}
        if not isinstance(results, Mapping):
            raise UsageError(
                "eval_func must return a dict of metrics such as {'accuracy': 0.9}, or None, "
                f"not {type_name(results)}."
            )
        return {str(name): to_float(str(name), value) for name, value in results.items()}

    def _free_name(self, name: str) -> str:
        """A result named like a training loss would be averaged into that loss's curve."""
        if name not in self.metric_storage._loss_names and name not in RESERVED_NAMES:
            return name
        if f"eval_{name}" not in self.metric_storage:
            _log.warning("Training logs %r too, so the evaluation's is 'eval_%s'.", name, name)
        return f"eval_{name}"
