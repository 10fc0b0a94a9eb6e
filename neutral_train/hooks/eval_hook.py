"""Evaluation during training."""

import itertools
import logging
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, ExitStack, nullcontext
from typing import Any

from neutral_train import _random_state
from neutral_train._checks import type_name
from neutral_train.backend._convert import to_float
from neutral_train.backend.registry import imported_backends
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
    _is_evaluating = False
    _is_for_rank_0 = False
    _has_results = False

    def __init__(self, period: int, eval_func: Callable[[], Mapping[str, Any] | None]) -> None:
        super().__init__(period)
        if not callable(eval_func):
            raise UsageError(f"eval_func must be a function, not {type_name(eval_func)}.")
        self._eval_func = eval_func

    def _on_period(self) -> None:
        results = _random_state.undone_on_failure(imported_backends(), self._results)
        named = {self._free_name(name): value for name, value in results.items()}
        for name, value in named.items():
            self.metric_storage._record(name, value, self.trainer.cur_iter, smooth=False)
        self.metric_storage._evaluation_names.update(dict.fromkeys(named))
        self._has_results = self._has_results or bool(named)

    def _results(self) -> dict[str, float]:
        ranks = self.trainer._ranks
        if ranks.world_size == 1:
            return self._evaluate(nullcontext())[0]
        purpose = f"the evaluation after iteration {self.trainer.cur_iter}"
        if not ranks.are_all_at(purpose):
            return self._evaluate(alone())[0]
        if self._is_for_rank_0:
            own = ({}, 0) if ranks.rank else self._evaluate(alone())
        else:
            own = self._evaluate(nullcontext())
        by_rank, shares = zip(*ranks.exchange(own, f"the end of {purpose}"), strict=True)
        if shares[0] and not any(shares[1:]) and not any(by_rank[1:]):
            self._is_for_rank_0 = True  # Only rank 0 evaluates, so it must have all of its Loader.
            return self._results()
        return weighted_means(by_rank, shares)

    def _evaluate(self, scope: AbstractContextManager[object]) -> tuple[dict[str, float], int]:
        """Return the results, and the number of samples in this rank's shares of Loaders."""
        with scope, counting_shares() as shares, ExitStack() as scopes:
            scopes.enter_context(self.trainer._model.evaluating())
            for hook in self.trainer._hooks:
                scopes.enter_context(hook._evaluation_scope())
            self._is_evaluating = True
            try:
                return self._checked(self._eval_func()), sum(shares)
            finally:
                self._is_evaluating = False

    def _checked(self, results: Any) -> dict[str, float]:
        if results is None:
            return {}
        if not isinstance(results, Mapping):
            raise UsageError(
                "eval_func must return a dict of metrics such as {'accuracy': 0.9}, or None, "
                f"not {type_name(results)}."
            )
        return {str(name): to_float(str(name), value) for name, value in results.items()}

    def _free_name(self, wanted: str) -> str:
        """A name that training or another evaluation logs would join that one's curve."""
        is_trainings = wanted in self.metric_storage._loss_names or wanted in RESERVED_NAMES
        name = first = f"eval_{wanted}" if is_trainings else wanted
        owners, key = self.trainer._hooks.evaluation_owners, self.trainer._hooks.key_of(self)
        numbers = itertools.count(2)
        while owners.get(name, key) != key:
            name = f"{first}_{next(numbers)}"
        if name != wanted and name not in owners:
            _log.warning("The name %r is taken, so this evaluation's is %r.", wanted, name)
        owners[name] = key
        return name
