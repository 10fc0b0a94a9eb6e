"""Keeps the checkpoints with the best values of a metric."""

import itertools
import logging
import math
import re
from collections.abc import Mapping
from contextlib import nullcontext
from pathlib import Path
from typing import Any, NamedTuple

from neutral_train.checkpoint.best_files import BestFiles
from neutral_train.checkpoint.layout import broadcast, from_rank_0
from neutral_train.engine.objective import RESERVED_NAMES
from neutral_train.engine.progress import Progress
from neutral_train.errors import CheckpointError, UsageError
from neutral_train.hooks.ema_hook import EMAHook
from neutral_train.hooks.metric_monitor import MetricMonitor
from neutral_train.hooks.weight_swap import WeightSwap
from neutral_train.storage import nested_state
from neutral_train.storage.shards import keep_own_part
from neutral_train.utils.checks import check_bool, check_int
from neutral_train.weights import load_weights
from neutral_train.weights.sources import from_checkpoint, read_for_weights

__all__ = ["BestCheckpointHook"]

_log = logging.getLogger("neutral_train")

_RESTORING = "restoring the best weights"


class _Kept(NamedTuple):
    value: float
    iteration: int | None  # Format 1 does not say.
    is_averaged: bool  # The value is that of an EMAHook's weights.


class BestCheckpointHook(MetricMonitor):
    """Saves `ckpt_dir/best.safetensors` whenever `metric` improves. Retention never deletes it.

    Args:
        metric: A logged name, such as one that an `EvalHook` gives.
        mode: "min" or "max": which is better.
        file_name: None is best.safetensors, or for further such hooks best_METRIC.safetensors.
        keep: How many to keep. Those after the best are named best.iter_N.safetensors.
        restore: Load the best weights, as they were judged, when the run reaches its limit or
            stops early. Checkpoints and further training go on from the last weights. With
            `work_dir=None`, the best are kept in memory.

    Example:
        hook = nt.BestCheckpointHook("accuracy", "max", keep=3, restore=True)
    """

    def __init__(
        self,
        metric: str,
        mode: str,
        *,
        file_name: str | None = None,
        keep: int = 1,
        restore: bool = False,
    ) -> None:
        super().__init__(metric, mode)
        self._file_name = file_name
        self._keep, self._restores = check_int("keep", keep, 1), check_bool("restore", restore)
        self._kept: list[_Kept] = []  # The best first. Only rank 0 knows them.
        self._awaits_file = False  # Among several ranks, it is written at the next vote.
        self._in_memory: dict[int, dict[str, Any]] = {}  # By iteration, in place of a file.
        self._left_out: set[str] = set()  # The frozen weights that the best file lacks,
        self._thawed: dict[str, Any] = {}  # and the values of those that have trained since.
        self._swap: WeightSwap | None = None

    @property
    def file_name(self) -> str:
        """The name of the file that this hook saves."""
        if self._file_name is not None:
            return self._file_name
        taken: list[str] = []
        for hook in self.trainer.run_state.hooks.of_kind(BestCheckpointHook):
            stem = "best_" + re.sub(r"[^\w.-]", "_", hook._reader.metric) if taken else "best"
            names = (f"{stem}{f'_{n}' * (n > 1)}.safetensors" for n in itertools.count(1))
            # Some file systems ignore case.
            name = hook._file_name or next(each for each in names if each.lower() not in taken)
            if hook is self:
                break
            taken.append(name.lower())
        return name

    @property
    def is_restored(self) -> bool:
        """Whether the model holds the best weights that `restore` has put into it."""
        return self._swap is not None and self._swap.holds

    @property
    def _files(self) -> BestFiles | None:
        folder = self.trainer.ckpt_dir
        return None if folder is None else BestFiles(Path(folder, self.file_name))

    @property
    def _iteration(self) -> int:
        return self.trainer.run_state.progress.num_iters_completed - 1

    def before_train(self) -> None:
        self._check_setup()
        if self._swap is not None and self._swap.holds:
            self._swap.undo()
        self._swap = None
        if self.trainer.run_state.strategy.rank == 0:
            self._find_kept()

    def _check_setup(self) -> None:
        state = self.trainer.run_state
        if not self._restores:
            if self._files is None:
                raise UsageError(
                    "With work_dir=None, BestCheckpointHook has nowhere to save. Give a work_dir, "
                    "or pass restore=True to keep the best weights in memory."
                )
        elif state.strategy.is_sharded and self._files is None:
            raise UsageError("A sharded model's best weights need a file: give a work_dir.")
        elif sum(hook._restores for hook in state.hooks.of_kind(BestCheckpointHook)) > 1:
            raise UsageError("Only one BestCheckpointHook can have restore=True.")
        elif any(optimizer.state().get("outside") for optimizer in state.optimizers):
            raise UsageError(
                "restore=True loads the model's weights, but the optimizer also trains parameters "
                "outside it, which would no longer fit them. Make those part of the model; or "
                "leave restore out, and call nt.load_weights for the model alone."
            )
        elif not state.strategy.communicator.are_all_at("BestCheckpointHook(restore=True)"):
            raise UsageError("Register BestCheckpointHook(restore=True) on every rank.")

    def _find_kept(self) -> None:
        """Hold the list against what is there: a run may resume elsewhere, or from further back."""
        files, wanted = self._files, self._kept[: self._keep]
        found = files.found() if files else dict.fromkeys(self._in_memory)
        in_best = next((n for n, path in found.items() if files and path == files.best), None)
        wanted = [k._replace(iteration=in_best) if k.iteration is None else k for k in wanted]
        self._kept = [k for k in wanted if k.iteration in found or k.iteration == self._iteration]
        self.best = self._kept[0].value if self._kept else None
        if wanted and wanted[0] not in self._kept:
            _log.warning(
                "The weights with the best %s so far, %.4g, are not in this run's folder. The "
                "best is chosen among the rest.",
                *(self._reader.metric, wanted[0].value),
            )
        if unsaved := [each for each in self._kept if each.iteration not in found]:
            self._save(unsaved[0])
        else:
            self._tidy()

    def _on_reading(self, value: float, improved: bool) -> None:
        others = [each for each in self._kept if each.iteration != self._iteration]
        if math.isnan(value) or (others != self._kept and not improved):
            return
        new = _Kept(value, self._iteration, self._has_judged_averages())
        ranking = sorted([*others, new], key=lambda each: -self._sign * each.value)
        self._kept = ranking[: self._keep if self._files else 1]
        if new in self._kept:
            self._save(new)
        if improved:
            where = f"saved {self.file_name}" if self._files else "kept in memory"
            _log.info("Best %s so far, %.4g: %s.", self._reader.metric, value, where)

    def _has_judged_averages(self) -> bool:
        state, metric = self.trainer.run_state, self._reader.metric
        if metric in state.metrics.evaluation_names:
            return True
        if metric in state.metrics.loss_names or metric in RESERVED_NAMES:
            return False
        done = state.progress.num_iters_completed
        return any(hook.used_after == done for hook in state.hooks.of_kind(EMAHook))

    def _save(self, new: _Kept) -> None:
        state, files, is_first = self.trainer.run_state, self._files, new == self._kept[0]
        if files is None:
            self._in_memory = {}  # One copy at a time.
            with state.evaluating() if new.is_averaged else nullcontext():
                self._in_memory = {self._iteration: nested_state.copied(state.model.state())}
            return
        if is_first and self._keep > 1:
            files.give_way()
        name = self.file_name
        if not is_first:
            name = str(Path(name).with_name(files.numbered(self._iteration).name))
        self.trainer.save_best_checkpoint(name, averaged=new.is_averaged)
        self._awaits_file = state.strategy.world_size > 1
        if not self._awaits_file:
            self._tidy()

    def _tidy(self) -> None:
        """Delete what has dropped out, now that the file which took its place is written."""
        self._awaits_file = False
        if (files := self._files) is None:
            return
        found = files.found()
        ranking = [n for _, n, _ in self._kept if n is not None and n in found]
        if self._keep > 1 or (ranking and found[ranking[0]] != files.best):
            files.arrange(ranking)
        self._left_out = files.left_out() if ranking and self._restores else set()
        self._thawed = {name: each for name, each in self._thawed.items() if name in self._left_out}

    def before_iter(self) -> None:
        if self._awaits_file:
            self._tidy()
        self._keep_thawed()  # A manual step has no `after_backward`.

    def after_backward(self) -> None:
        self._keep_thawed()

    def watches(self, progress: Progress) -> bool:
        """Whether the metric may be new at `progress`, or a file waits to be put in order."""
        return self._awaits_file or super().watches(progress)

    def _keep_thawed(self) -> None:
        if self._left_out:  # The best file needs these values, and the update would lose them.
            model = self.trainer.run_state.model
            trainable = {name for name, each in model.parameters().items() if each.is_trainable}
            if thawed := (trainable & self._left_out) - self._thawed.keys():
                weights = model.state()
                self._thawed |= nested_state.copied(
                    {name: weights[name] for name in sorted(thawed)}
                )

    def after_train(self) -> None:
        super().after_train()
        if self._awaits_file:
            self._tidy()
        if self._restores:
            self._restore_if_ended()

    def _restore_if_ended(self) -> None:
        state = self.trainer.run_state
        own = state.has_ended, self._kept[:1], self._left_out - self._thawed.keys()
        has_ended, best, untouched = state.strategy.all_gather(own, _RESTORING)[0]
        if not has_ended:
            _log.info("The run has not ended, so the model keeps its last weights.")
            return
        if not best:
            _log.warning(
                "There is no best %s, so the model keeps its last weights.", self._reader.metric
            )
            return
        swap = WeightSwap(state, untouched)
        if state.strategy.is_sharded:
            self._load_best_shards()
        elif state.strategy.rank == 0:
            self._load_best(swap)
        if (
            state.strategy.world_size > 1 and not state.strategy.is_sharded
        ):  # The hosts need not share a disk.
            weights = {} if state.strategy.rank else state.model.state()
            parts = nested_state.split({n: each for n, each in weights.items() if n in swap.own})
            received = nested_state.join(*broadcast(*parts, state.strategy, _RESTORING))
            if state.strategy.rank:
                state.model.load_state(received)
        swap.complete()
        self._swap = swap
        _log.info(
            "Restored the weights of iteration %d, whose %s was %.4g.",
            *(best[0].iteration, self._reader.metric, best[0].value),
        )

    def _load_best_shards(self) -> None:
        state, files = self.trainer.run_state, self._files
        keep = keep_own_part(state.model, state.backend.arrays)
        own = read_for_weights(files.best, keep) if files and not state.strategy.rank else None
        if (best := from_rank_0(own, state.strategy, keep)) is not None:
            state.model.load_state(from_checkpoint(best, averaged=None).weights)

    def _load_best(self, swap: WeightSwap) -> None:
        model = self.trainer.run_state.model
        if (files := self._files) is None:
            model.load_state(*self._in_memory.values())
            return
        model.load_state({n: each for n, each in self._thawed.items() if n in swap.own})
        try:
            load_weights(model.native, files.best, strict=not model.deferred_names())
        except CheckpointError as error:
            swap.undo()
            raise CheckpointError(
                "Training has ended and is saved, but the best weights could not be restored. "
                f"Use nt.load_weights on a model that is built as at the start. {error}"
            ) from error

    def training_weights(self) -> Mapping[str, Any]:
        return self._swap.own if self._swap is not None and self._swap.holds else {}

    def state_dict(self) -> dict[str, Any]:
        """Return the best values and their iterations."""
        kept = [list(each) for each in self._kept]
        return super().state_dict() | {"kept": kept, "thawed": dict(self._thawed)}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Go on from a `state` that `state_dict` returned."""
        super().load_state_dict(state)
        if state["metric"] == self._reader.metric:
            only_best = [] if self.best is None else [(self.best, None, True)]
            self._kept = [_Kept(*each) for each in state.get("kept", only_best)]
            self._thawed = dict(state.get("thawed", {}))
