"""What a checkpoint holds: each part of a run under its name."""

import logging
import shutil
from collections.abc import Callable
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from numpy.typing import NDArray

from neutral_train import _random_state
from neutral_train._files import StrPath, atomic_write, unused_path
from neutral_train._hand_over import HandOver
from neutral_train._launch import Launch
from neutral_train._loop import Loop
from neutral_train._metrics import MetricStorage
from neutral_train.backend.contracts import Backend, Model, Optimizer
from neutral_train.backend.registry import imported_backends
from neutral_train.checkpoint import _file, _tree
from neutral_train.checkpoint._file import Checkpoint
from neutral_train.checkpoint._folder import CheckpointFolder
from neutral_train.checkpoint._validate import model_problems, optimizer_problems, shape_problems
from neutral_train.engine._step import Step
from neutral_train.errors import CheckpointError, PairingError
from neutral_train.hooks._hook_list import HookList
from neutral_train.lr_scheduler import LRWarmupScheduler
from neutral_train.weights._weight_map import as_weight_map

_log = logging.getLogger("neutral_train")


@dataclass
class Checkpointer:
    find_folder: Callable[[], Path]
    backend: Backend
    model: Model
    optimizer: Optimizer
    scheduler: LRWarmupScheduler
    loop: Loop
    step: Step
    metrics: MetricStorage
    hooks: HookList
    launch: Launch
    _folder: CheckpointFolder | None = None
    wrote_the_newest: bool = False  # Or resumed from it.
    is_starting: bool = False  # `train` is looking for its checkpoint, on every rank.
    _saved_by: str = ""  # The backend of the file that is being loaded.
    _loaded_sequence: int = -1
    _periodic_name: str | None = None
    _has_warned: bool = False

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
        if header is not None and header.sequence > self._loaded_sequence:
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
            "scheduler": self.scheduler.state_dict(),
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

    def load(self, checkpoint: Checkpoint, weight_map: Any = None) -> None:
        """Either everything is loaded, or nothing has changed."""
        self._saved_by = checkpoint.tree["backend"]
        own = self._own_part(checkpoint)
        if weight_map is None and self._saved_by == self.backend.name:
            weights, optimizer_state = checkpoint.section("model"), checkpoint.section("optimizer")
            self._refuse_if(checkpoint, model_problems(self.model, weights))
            notices: list[str] = []
        else:
            weights, optimizer_state, notices = self._hand_over(checkpoint, weight_map, own)
        self._refuse_if(checkpoint, optimizer_problems(self.optimizer, optimizer_state))
        progress, data = own["progress"], own["data"]
        self._restart_epoch_if_resized(progress, data)
        # These run the user's code, which may refuse. The parts after them cannot fail.
        self._load_or_undo(
            checkpoint,
            (self.hooks, own["hooks"]),
            (self.scheduler, checkpoint.section("scheduler")),
            (self.loop.stream, data),
        )
        self.model.load_state(weights)
        self.optimizer.load_state(optimizer_state)
        self.step.load_state_dict(checkpoint.section("step"))
        self.metrics.load_state_dict(own["metrics"])
        self.loop.load_state_dict(progress)
        self.loop.seeding.load_state_dict(own["seeding"])
        if own["random"] is None or self._saved_by != self.backend.name:
            self.loop.seeding.join_run(progress["num_iters_completed"])
        if own["random"] is not None:
            _random_state.restore(own["random"], imported_backends())
        self._loaded_sequence = checkpoint.header.sequence
        for notice in notices:
            _log.warning("%s", notice)
        self._warn_if_inexact(self._caveat_of_ranks(checkpoint) or progress["caveat"])

    def _own_part(self, checkpoint: Checkpoint) -> dict[str, Any]:
        """The top level is rank 0's. Another rank's entry holds what differs on that rank."""
        entries, rank = checkpoint.tree["processes"], self.launch.rank
        is_known = rank < len(entries) and _num_ranks(checkpoint) == self.launch.world_size
        part = {name: checkpoint.section(name) for name in ("progress", "metrics", "seeding")}
        part["hooks"] = checkpoint.section("hooks", self._to_native)
        entry = _tree.join(entries[rank if is_known else 0], checkpoint.arrays, self._to_native)
        part["progress"].update(entry.pop("counters", {}))
        if "hooks" in entry:
            shared = {key: part["hooks"][key] for key in entry.pop("hooks_like_rank_0")}
            entry["hooks"].update(shared)
        if rank and not is_known:
            entry["random"], entry["data"]["mark"] = None, {}
        return {**part, **entry}

    def _caveat_of_ranks(self, checkpoint: Checkpoint) -> str | None:
        saved, now = _num_ranks(checkpoint), self.launch.world_size
        if saved != now:
            return (
                f"the number of ranks was {saved} and is now {now}. That changes the random "
                "numbers, and the batch unless batch_size has been changed to make up for it."
            )
        if len(checkpoint.tree["processes"]) < saved:
            return "rank 0 saved the file by itself, without the other ranks' random state."
        return None

    def _load_or_undo(self, checkpoint: Checkpoint, *parts: tuple[Any, Any]) -> None:
        with ExitStack() as undo:
            for part, state in parts:
                with suppress(Exception):  # A hook may have no state to give before it starts.
                    undo.callback(part.load_state_dict, self._copy(part.state_dict()))
                try:
                    part.load_state_dict(state)
                except Exception as error:
                    raise CheckpointError(
                        f"{checkpoint.path} does not fit this run: a hook, the schedule or the "
                        f"loader refused its state with {error!r}. Nothing was changed."
                    ) from error
            undo.pop_all()

    def _copy(self, state: Any) -> Any:
        tree, arrays = _tree.split(state)
        return _tree.join(tree, {key: a.copy() for key, a in arrays.items()}, self._to_native)

    def _warn_if_inexact(self, of_the_file: str | None) -> None:
        if self.loop.progress.is_finished or self._has_warned:
            return
        reason = self.loop.stream.caveat()
        if reason:
            reason += " nt.data.Loader resumes exactly."
        if reason := of_the_file or reason:
            self._has_warned = True
            _log.warning("This resume may not be exact: %s", reason)

    def _hand_over(
        self, checkpoint: Checkpoint, weight_map: Any, own: dict[str, Any]
    ) -> tuple[Any, Any, list[str]]:
        try:
            hand_over = HandOver(checkpoint, self.backend, self.model, as_weight_map(weight_map))
            weights = hand_over.weights()
            optimizer_state = hand_over.optimizer_state(self.optimizer)
        except (CheckpointError, PairingError) as error:
            self._refuse_if(checkpoint, [str(error).removesuffix(".")])
        self._refuse_if(checkpoint, shape_problems(self.model, weights))
        for key, state in checkpoint.section("hooks").items():
            if isinstance(state, dict) and state.keys() == {"averages"} and key in own["hooks"]:
                averages = hand_over.renamed(state["averages"])  # Of an EMAHook.
                place = partial(self.backend.arrays.from_numpy, device=self.model.device)
                own["hooks"][key] = {
                    "averages": {
                        n: place(a.astype(self.model.float_type)) for n, a in averages.items()
                    }
                }
        notices = hand_over.notices
        if self._saved_by != self.backend.name:
            _log.info(
                "Taking over a run from the %s backend. Dropout draws other numbers here.",
                self._saved_by,
            )
            if not self.loop.stream.can_continue(own["data"], self._saved_by):
                own["data"]["mark"] = {}
                notices.append(
                    "The loader is of another kind than the run's, so the rest of this epoch may "
                    "hold other samples. nt.data.Loader is the same on both backends."
                )
        return weights, optimizer_state, notices

    def _refuse_if(self, checkpoint: Checkpoint, problems: list[str]) -> None:
        if problems:
            raise CheckpointError(
                f"{checkpoint.path} does not fit this run: {'; '.join(problems)}. Nothing was "
                "changed. For a new run, choose another work_dir; to take only the weights, use "
                "nt.load_weights."
            )

    def _restart_epoch_if_resized(self, progress: dict[str, Any], data: dict[str, Any]) -> None:
        length = self.loop.stream.length
        if data["length"] != length and progress["num_iters_completed_in_epoch"]:
            _log.warning(
                "An epoch had %s batches when this checkpoint was saved, and has %s now. "
                "Epoch %d starts again from its first batch.",
                *(data["length"], length, progress["num_epochs_completed"]),
            )
            progress["num_iters_completed_in_epoch"] = 0
            data.update(position=0, mark={})

    def _to_native(self, values: NDArray[Any], tag: dict[str, Any]) -> Any:
        backend = next((b for b in imported_backends() if b.name == tag["native"]), self.backend)
        if tag["native"] == self._saved_by:  # It was the model's framework, so it is again.
            backend = self.backend
        on_host = tag["on_host"] or backend is not self.backend
        device = backend.arrays.resolve_device("cpu") if on_host else self.model.device
        return backend.arrays.from_numpy(values, device)


def _num_ranks(checkpoint: Checkpoint) -> int:
    return int(checkpoint.tree.get("launch", {}).get("ranks", 1))
