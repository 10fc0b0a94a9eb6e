"""What a checkpoint holds: each part of a run under its name."""

import os
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from neutral_train.backend import random_state
from neutral_train.backend.contracts import Backend, Model, Optimizer
from neutral_train.backend.registry import imported_backends
from neutral_train.checkpoint import nested_state, resume_rule
from neutral_train.checkpoint.experiment.changes import changes
from neutral_train.checkpoint.experiment.record import Experiment
from neutral_train.checkpoint.file_format import Checkpoint, Header
from neutral_train.checkpoint.folder import CheckpointFolder, read_file_or_run
from neutral_train.checkpoint.validate import model_problems, optimizer_problems
from neutral_train.engine.frozen_state import FrozenState
from neutral_train.engine.hook_list import HookList
from neutral_train.engine.loop import Loop
from neutral_train.engine.metric_storage import MetricStorage
from neutral_train.engine.step import Step
from neutral_train.errors import CheckpointError
from neutral_train.hooks import BestCheckpointHook
from neutral_train.lr_scheduler import LRWarmupScheduler
from neutral_train.utils.files import StrPath
from neutral_train.utils.launchers import Launch


@dataclass
class Checkpointer:
    find_folder: Callable[[], Path]
    backend: Backend
    model: Model
    optimizer: Optimizer
    scheduler: Callable[[], LRWarmupScheduler]  # The Trainer's may be replaced.
    loop: Loop
    step: Step
    metrics: MetricStorage
    hooks: HookList
    launch: Launch
    experiment: Experiment
    switches: FrozenState
    _folder: CheckpointFolder | None = None
    wrote_the_newest: bool = False  # Or resumed from it.
    is_starting: bool = False  # `train` is looking for its checkpoint, on every rank.
    _periodic_name: str | None = None
    has_warned_of_inexactness: bool = False
    writer: str = field(default_factory=lambda: os.urandom(8).hex())
    reason_to_set_aside: str = ""
    keeps_the_weights: bool = False  # In a second phase: they may have been pruned since.
    holds_the_folder: bool = False  # It has started there, or loaded one of its files.
    _has_started: bool = False
    _past: set[Header] = field(default_factory=set)  # The files that lead up to the present state.

    def folder(self, rescan: bool = False) -> CheckpointFolder:
        if rescan or self._folder is None or self._folder.path != self.find_folder():
            self._folder = CheckpointFolder(self.find_folder())
        return self._folder

    def save(self, name: str) -> None:
        self.backend.arrays.synchronize()  # A queued update that fails must not be saved as made.
        self.hooks.call("_before_save")
        # Inside a window the gradients are not saved, so an earlier file is the better start.
        is_a_start = not self.loop.progress.num_iters_in_window and (
            self.holds_the_folder or not self.strangers()
        )
        is_periodic = name == self._periodic_name
        self._past.add(
            self.folder().save(name, self._state(name), is_periodic, is_a_start, self.writer)
        )
        self.wrote_the_newest = is_a_start or self.wrote_the_newest

    def note_loaded(self, checkpoint: Checkpoint) -> None:
        folder = self.folder(rescan=True)
        self.holds_the_folder = checkpoint.path.parent.resolve() == folder.path.resolve()
        last = checkpoint.header.sequence if self.holds_the_folder else -1
        self._past = {
            header
            for header in folder.of_the_run().values()
            if header.sequence <= last or (header in self._past and not self._has_started)
        }

    def note_started(self) -> None:
        self._has_started = self.holds_the_folder = True
        self.reason_to_set_aside = ""

    def strangers(self) -> list[Path]:
        """Return the folder's checkpoints of another run, or of a future that is given up."""
        return [p for p, header in self.folder().of_the_run().items() if header not in self._past]

    def are_weights_finite(self) -> bool:
        arrays, state = self.backend.arrays, self.model.state()
        trained = (
            state[n] for n, p in self.model.parameters().items() if n in state and p.is_trainable
        )
        return all(np.isfinite(arrays.to_numpy_briefly(weight)).all() for weight in trained)

    def save_periodic(self, name: str, save: Callable[[str], None]) -> None:
        """`save` is the Trainer's method, which a subclass may extend."""
        self._periodic_name = name
        try:
            save(name)
        finally:
            self._periodic_name = None

    def prune(self, count: int) -> None:
        if self.launch.rank == 0:
            self.folder().keep_newest(count)

    def check_hooks_can_be_saved(self) -> None:
        """Better to fail now than at the first checkpoint, hours in."""
        nested_state.split({"hooks": self.hooks.state_dict()})

    def _own_state(self) -> dict[str, Any]:
        return {
            "random": random_state.capture(imported_backends()),
            "data": self.loop.stream.state_dict(),
        }

    def _state(self, name: str) -> dict[str, Any]:
        best_hooks = [hook for hook in self.hooks if isinstance(hook, BestCheckpointHook)]
        weights = self.model.state()
        for hook in reversed(list(self.hooks)):
            weights.update(hook._weights_set_aside())
        return {
            "backend": self.backend.name,
            "experiment": self.experiment.record(),
            "is_best": name in [hook.file_name for hook in best_hooks],
            "switches": self.switches.state_dict(),
            "evaluations": self.hooks.evaluation_owners,
            "progress": self.loop.state_dict(),
            "model": weights,
            "optimizer": {"kind": self.optimizer.kind, **self.optimizer.state()},
            "scheduler": self.scheduler().state_dict(),
            "step": self.step.state_dict(),
            "seeding": self.loop.seeding.state_dict(),
            "metrics": self.metrics.state_dict(),
            "hooks": self.hooks.state_dict(),
            "processes": [self._own_state()],
            "launch": {
                "ranks": self.launch.world_size,
                "job": self.launch.job,
                "attempt": self.launch.attempt,
            },
        }

    def find(self, path: StrPath | None, auto_resume: bool, rescan: bool) -> Checkpoint | None:
        """Return the checkpoint that is named, or else the newest, if it is to be continued."""
        self.keeps_the_weights = False
        record = self.experiment.record() if self.launch.rank == 0 else {}  # Before any loading.
        if self.scheduler()._chooses_unit:  # Then it takes the run's.
            record.pop("schedule's unit", None)
        if path is not None:
            named = read_file_or_run(Path(path))
            resume_rule.check_classes(named, record)
            if record:
                resume_rule.report_changes(named, record)
            return named
        if not auto_resume or (newest := self.folder(rescan).newest()) is None:
            return None
        if not record or "experiment" not in newest.tree or newest.header.writer == self.writer:
            return newest
        is_unfinished = self.has_work_left(newest) or not self.is_starting
        is_same_model = self.is_starting and resume_rule.is_second_phase(newest, self.model.native)
        # In one process, another `torch.manual_seed` is a loop over seeds, each stopped by a hook.
        may_be_a_loop = self.is_starting and resume_rule.was_trained_here(newest)
        may_be_a_loop = may_be_a_loop and self.experiment.seed is None and not is_same_model
        saved = newest.section("experiment")
        found = self._misfits(newest) or changes(saved, record, is_unfinished and not may_be_a_loop)
        if not self.is_starting:  # The caller wants weights, and must not be left without.
            if found:
                raise resume_rule.refusal(newest, found)
            return newest
        reason = resume_rule.reason_to_set_aside(newest, found, is_unfinished, self.model.native)
        self.reason_to_set_aside, self.keeps_the_weights = reason, is_same_model
        return None if reason else newest

    def _misfits(self, checkpoint: Checkpoint) -> list[str]:
        if checkpoint.tree["backend"] != self.backend.name:  # Only the hand-over can tell.
            return []
        optimizer = {"kind": checkpoint.tree["optimizer"]["kind"], "parameters": {}}
        problems = model_problems(self.model, checkpoint.section("model"))
        return problems + optimizer_problems(self.optimizer, optimizer)

    def has_work_left(self, checkpoint: Checkpoint) -> bool:
        return resume_rule.has_work_left(checkpoint, self.loop.progress, self.hooks)

    def was_restarted(self) -> bool:
        """Whether an earlier attempt of this very job left the folder's newest checkpoint."""
        if not self.launch.attempt or self.launch.rank or self.wrote_the_newest:
            return False
        newest = None
        with suppress(CheckpointError):
            newest = self.folder().newest()
        saved = newest.tree.get("launch") if newest else None
        return bool(
            saved and saved["job"] == self.launch.job and saved["attempt"] < self.launch.attempt
        )
