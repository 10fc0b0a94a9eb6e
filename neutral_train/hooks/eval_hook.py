"""Evaluation during training."""

import itertools
import logging
import re
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, nullcontext
from typing import Any

from neutral_train.backend import random_state
from neutral_train.backend.registry import imported_backends
from neutral_train.backend.values import to_float
from neutral_train.distributed.connection import alone
from neutral_train.distributed.shares import noting_shares, weighted_means
from neutral_train.engine.lockstep import in_lockstep
from neutral_train.engine.objective import RESERVED_NAMES
from neutral_train.errors import UsageError
from neutral_train.hooks.periodic import PeriodicHook
from neutral_train.utils.checks import type_name

__all__ = ["EvalHook"]

_log = logging.getLogger("neutral_train")

_NEEDS_GRADIENTS = (
    "An EvalHook's function runs without gradients. If it needs them, put its work inside "
    "`with torch.enable_grad():`, or pass `torch.enable_grad()(eval_func)`."
)


class EvalHook(PeriodicHook):
    """Calls `eval_func()` each period and at the end, and logs the dict that it returns.

    It runs in evaluation mode, without gradients. A function that needs them turns them on with
    `torch.enable_grad()` or `autograd.record()`.

    A function that was written for one process runs inside `nt.distributed.alone()`, as does a
    hook that only some ranks have. Other results that differ between ranks are averaged.

    Args:
        period: How many of `unit` lie between two calls. With 0 it runs at the end only.
        eval_func: Takes no arguments, and returns None or a dict of numbers. A vector is logged
            as name/0, name/1 and so on.
        unit: "epoch" or "update". None counts as the run's limit does, in epochs or iterations.
        prefix: Put before each name, such as "test/".

    Example:
        hook = nt.EvalHook(1, lambda: nt.evaluate(model, held_out, "accuracy"))
    """

    priority = 1
    _needs_whole_loaders = False
    has_results = False  # Whether it has logged anything yet.

    def __init__(
        self,
        period: int,
        eval_func: Callable[[], Mapping[str, Any] | None],
        *,
        unit: str | None = None,
        prefix: str = "",
    ) -> None:
        super().__init__(period, unit)
        if not isinstance(prefix, str):
            raise UsageError(f"prefix must be text, not {type_name(prefix)}.")
        self._prefix = prefix
        if not callable(eval_func):
            raise UsageError(f"eval_func must be a function, not {type_name(eval_func)}.")
        self._eval_func = eval_func

    def _on_period(self) -> None:
        results = random_state.undone_on_failure(imported_backends(), self._results)
        named = {self._free_name(name): value for name, value in results.items()}
        for name, value in named.items():
            self.metric_storage.record(name, value, self.trainer.cur_iter, smooth=False)
        self.metric_storage.evaluation_names.update(dict.fromkeys(named))
        self.has_results = self.has_results or bool(named)

    def _results(self) -> dict[str, float]:
        ranks = self.trainer.run_state.strategy.communicator
        if ranks.world_size == 1:
            return self._evaluate(nullcontext())[0]
        purpose = f"the evaluation after iteration {self.trainer.cur_iter}"
        if not ranks.are_all_at(purpose):
            return self._evaluate(alone())[0]
        own = self._evaluate(alone() if self._needs_whole_loaders else nullcontext())
        by_rank, shares = zip(*ranks.exchange(own, f"the end of {purpose}"), strict=True)
        if any(shares) and len(set(map(repr, by_rank))) > 1:
            # Each rank has scored its own share, and only a mean could be put together from those.
            _log.info("The ranks' scores differ, so each evaluates on all samples from now on.")
            self._needs_whole_loaders = True
            return self._results()
        return weighted_means(by_rank, [1] * len(by_rank))

    def _evaluate(self, scope: AbstractContextManager[object]) -> tuple[dict[str, float], bool]:
        """Return the results, and whether a Loader has given only this rank's share."""
        state = self.trainer.run_state
        with scope, noting_shares() as shares, state.evaluating():
            try:
                with (
                    (arrays := state.backend.arrays).no_gradients(),
                    in_lockstep(state.model, arrays),
                ):
                    results = self._eval_func()
            except RuntimeError as error:
                if len(error.args) == 1 and re.search(
                    "(not|n't) require grad|requires_grad=False", str(error)
                ):
                    error.args = (f"{error}\n{_NEEDS_GRADIENTS}",)
                raise
            return self._checked(results), bool(shares)

    def _checked(self, results: Any) -> dict[str, float]:
        if results is None:
            return {}
        if not isinstance(results, Mapping):
            raise UsageError(
                "eval_func must return a dict of metrics such as {'accuracy': 0.9}, or None, "
                f"not {type_name(results)}."
            )
        numbers: dict[str, Any] = {}
        for key, value in results.items():
            name, shape = f"{self._prefix}{key}", list(getattr(value, "shape", ()))
            if isinstance(value, (list, tuple)) or (len(shape) == 1 and shape[0] > 1):
                numbers |= {f"{name}/{n}": each for n, each in enumerate(value)}
            else:
                numbers[name] = value
        return {name: to_float(name, value) for name, value in numbers.items()}

    def _free_name(self, wanted: str) -> str:
        """A name that training or another evaluation logs would join that one's curve."""
        is_trainings = wanted in self.metric_storage.loss_names or wanted in RESERVED_NAMES
        name = first = f"eval_{wanted}" if is_trainings else wanted
        hooks = self.trainer.run_state.hooks
        owners, key = hooks.evaluation_owners, hooks.key_of(self)
        numbers = itertools.count(2)
        while owners.get(name, key) != key:
            name = f"{first}_{next(numbers)}"
        if name != wanted and name not in owners:
            _log.warning("The name %r is taken, so this evaluation's is %r.", wanted, name)
        owners[name] = key
        return name
