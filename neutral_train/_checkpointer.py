"""What a checkpoint holds: each part of a run under its name."""

import logging
import shutil
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from neutral_train import _random_state
from neutral_train._files import StrPath, atomic_write, unused_path
from neutral_train._launch import Launch
from neutral_train._loop import Loop
from neutral_train._metrics import MetricStorage
from neutral_train.backend.contracts import Backend, Model, Optimizer
from neutral_train.backend.registry import imported_backends
from neutral_train.checkpoint import _file, _tree
from neutral_train.checkpoint._file import Checkpoint
from neutral_train.checkpoint._folder import CheckpointFolder
from neutral_train.engine._step import Step
from neutral_train.errors import CheckpointError
from neutral_train.hooks._hook_list import HookList
from neutral_train.lr_scheduler import LRWarmupScheduler

_log = logging.getLogger("neutral_train")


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
    _folder: CheckpointFolder | None = None
    wrote_the_newest: bool = False  # Or resumed from it.
    is_starting: bool = False  # `train` is looking for its checkpoint, on every rank.
    loaded_sequence: int = -1
    _periodic_name: str | None = None
    has_warned_of_inexactness: bool = False

    def folder(self, rescan: bool = False) -> CheckpointFolder:
        if rescan or self._folder is None or self._folder.path != self.find_folder():
            self._folder = CheckpointFolder(self.find_folder())
        return self._folder

    def save(self, name: str) -> None:
        self.backend.arrays.synchronize()  # A queued update that fails must not be saved as made.
        self.hooks.call("_before_save")
        self.folder().save(
            name,
            self._state(),
            is_periodic=name == self._periodic_name,
            # Inside a window the gradients are not saved, so an earlier file is the better start.
            auto_resumes=not self.loop.progress.num_iters_in_window,
        )
        self.wrote_the_newest = True

    def set_aside_if_abandoned(self, name: str, work_dir: Path) -> None:
        """Keep a file that is about to be replaced, if it is not from this run's own past."""
        header = self.folder().header_of(name)
        if header is not None and header.sequence > self.loaded_sequence:
            kept = unused_path(work_dir / "superseded" / Path(name).name)
            with atomic_write(kept) as partial:
                shutil.copyfile(self.folder().path / name, partial)
            _log.warning("An earlier attempt left its own %s. It is kept as %s.", name, kept)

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
        _tree.split({"hooks": self.hooks.state_dict()})

    def _own_state(self) -> dict[str, Any]:
        return {
            "random": _random_state.capture(imported_backends()),
            "data": self.loop.stream.state_dict(),
        }

    def _state(self) -> dict[str, Any]:
        weights = self.model.state()
        for hook in reversed(list(self.hooks)):
            weights.update(hook._weights_set_aside())
        return {
            "backend": self.backend.name,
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
        if path is not None:
            return _file.read(Path(path))
        return self.folder(rescan).newest() if auto_resume else None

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
