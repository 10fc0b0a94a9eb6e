"""Finds the checkpoint that a run continues from, and puts it back into the run."""

import logging
from contextlib import suppress
from pathlib import Path
from typing import Any

from numpy.typing import NDArray

from neutral_train.backend.contracts import Shard
from neutral_train.backend.registry import imported_backends
from neutral_train.backend.values import widen_bfloat16
from neutral_train.checkpoint import layout, resume_rule
from neutral_train.checkpoint.adapter import adapt
from neutral_train.checkpoint.experiment.changes import changes
from neutral_train.checkpoint.folder import read_file_or_run
from neutral_train.checkpoint.manager import CheckpointManager
from neutral_train.checkpoint.validate import model_problems, optimizer_problems, shape_problems
from neutral_train.engine.experiment import Experiment
from neutral_train.engine.state import Phase, RunState
from neutral_train.errors import CheckpointError, PairingError, UsageError
from neutral_train.storage.checkpoint_file import Checkpoint
from neutral_train.storage.shards import Keep, keep_own_part, part_like
from neutral_train.utils.files import StrPath
from neutral_train.utils.launchers import Launch
from neutral_train.weights.left_out import base_problem, stand_ins

_log = logging.getLogger("neutral_train")


class IncompatibleCheckpoint(CheckpointError):
    """The file is of another model or optimizer."""


class Resumer:
    def __init__(
        self, state: RunState, manager: CheckpointManager, experiment: Experiment, launch: Launch
    ) -> None:
        self._state, self._manager = state, manager
        self._experiment, self._launch = experiment, launch
        self.is_in_memory = False  # Once loaded or trained, `train` goes on without the folder.
        self.reason_to_set_aside = ""
        # This very model has finished that run, and the script may have changed it since.
        self._keeps_the_weights = False
        self._has_warned_of_inexactness = False

    def load(self, path: StrPath | None, auto_resume: bool, weight_map: Any) -> None:
        state, is_starting = self._state, self._state.phase is Phase.LOADING
        self._keeps_the_weights = False
        if path is None and not self._manager.has_folder:
            return
        if (checkpoint := self._find_for_all(path, auto_resume)) is None:
            return
        try:
            self._restore(checkpoint, weight_map)
        except IncompatibleCheckpoint:  # The record cannot tell that on the other backend.
            was_found = path is None and is_starting and "experiment" in checkpoint.tree
            if not was_found or self._has_work_left(checkpoint):
                raise
            self.reason_to_set_aside = (
                "It is another experiment: its model, base or optimizer differs."
            )
            return
        self.is_in_memory, self._manager.newest_is_own = True, path is None
        state.start_iter = state.progress.num_iters_completed
        _log.info("Resuming from %s at iteration %d.", checkpoint.path, state.start_iter)

    @property
    def _keep(self) -> Keep:
        return keep_own_part(self._state.model, self._state.backend.arrays)

    def was_requeued(self) -> bool:
        """Whether an earlier attempt of this very job left the folder's newest checkpoint."""
        launch, saved = self._launch, None
        if launch.attempt and not launch.rank and not self._manager.newest_is_own:
            with suppress(CheckpointError):
                newest = self._manager.folder().newest(self._keep)
                saved = newest and newest.tree.get("launch")
        return bool(saved and saved["job"] == launch.job and saved["attempt"] < launch.attempt)

    def _find_for_all(self, path: StrPath | None, auto_resume: bool) -> Checkpoint | None:
        """At a run's start, rank 0 reads and decides for every rank."""
        strategy, found, refusal = self._state.strategy, None, None
        if self._state.phase is not Phase.LOADING:
            return self._find(path, auto_resume)
        try:
            found = self._find(path, auto_resume) if strategy.rank == 0 else None
        except UsageError as error:
            refusal = error
        if (refusal := strategy.all_gather(refusal, "reading the checkpoint")[0]) is not None:
            raise refusal
        return layout.from_rank_0(found, strategy, self._keep)

    def _find(self, path: StrPath | None, auto_resume: bool) -> Checkpoint | None:
        """Return the checkpoint that is named, or else the newest, if it is to be continued."""
        state, manager = self._state, self._manager
        record = self._experiment.record() if state.strategy.rank == 0 else {}  # Before loading.
        for number, scheduler in enumerate(state.schedulers):
            if scheduler.chooses_unit:  # Then it takes the run's.
                record.pop(layout.numbered("schedule's unit", number), None)
        if path is not None:
            named = read_file_or_run(Path(path), self._keep)
            resume_rule.check_classes(named, record)
            if record:
                resume_rule.report_changes(named, record)
            return named
        newest = (
            manager.folder(state.phase is Phase.IDLE).newest(self._keep) if auto_resume else None
        )
        if not (newest and record and "experiment" in newest.tree):
            return newest
        if newest.header.writer == manager.writer:
            return newest
        saved, misfits = newest.section("experiment"), self._incompatibilities(newest)
        if state.phase is not Phase.LOADING:  # The caller wants weights, and must get them.
            if found := misfits or changes(saved, record, may_be_requeued=True):
                raise resume_rule.refusal(newest, found)
            return newest
        is_unfinished, model = self._has_work_left(newest), state.model.native
        self._keeps_the_weights = resume_rule.is_second_phase(newest, model)
        # In one process, another `torch.manual_seed` is a loop over seeds, each stopped by a hook.
        may_be_a_loop = resume_rule.was_trained_here(newest) and not self._keeps_the_weights
        may_be_a_loop = may_be_a_loop and state.seeding.seed is None
        found = misfits or changes(saved, record, is_unfinished and not may_be_a_loop)
        self.reason_to_set_aside = resume_rule.reason_to_set_aside(
            newest, found, is_unfinished, model
        )
        return None if self.reason_to_set_aside else newest

    def _incompatibilities(self, checkpoint: Checkpoint) -> list[str]:
        state = self._state
        if checkpoint.tree["backend"] != state.backend.name:  # Only the adapter can tell.
            return []
        entries = layout.optimizer_entries(checkpoint.tree)
        kinds = [{"kind": entry["kind"], "parameters": {}} for entry in entries]
        weights = checkpoint.section("model") | stand_ins(checkpoint.tree.get("frozen") or {})
        return model_problems(state.model, weights) + optimizer_problems(state.optimizers, kinds)

    def _has_work_left(self, checkpoint: Checkpoint) -> bool:
        saved, progress = checkpoint.tree["progress"], self._state.progress
        done, limit = saved["num_iters_completed"], progress.max_iters
        if progress.max_updates:
            done, limit = saved["num_updates_completed"], progress.max_updates
        elif progress.by_epoch:
            done, limit = saved["num_epochs_completed"], progress.max_epochs
        if done == limit and saved["unfinished"] is not None:  # Say, its last evaluation.
            return True
        return done < limit and not self._state.hooks.has_ended_run(checkpoint.section("hooks"))

    def _restore(self, checkpoint: Checkpoint, weight_map: Any) -> None:
        state, saved_by = self._state, checkpoint.tree["backend"]

        def to_native(values: NDArray[Any], tag: dict[str, Any]) -> Any:
            if isinstance(part := self._own_part(values, tag), Shard):
                return state.backend.arrays.from_shard(part)
            backend = state.backend  # What was the model's framework is so again.
            if tag["native"] != saved_by or saved_by == backend.name:
                backend = next((b for b in imported_backends() if b.name == tag["native"]), backend)
            on_host = tag["on_host"] or backend is not state.backend
            device = backend.arrays.resolve_device("cpu") if on_host else state.model.device
            values = values if backend.name == tag["native"] else widen_bfloat16(values)
            return backend.arrays.from_numpy(values, device)

        states = layout.from_file(checkpoint, state.strategy, to_native)
        states["model"] |= stand_ins(states["frozen"] or {})
        states, notices = self._fitted(states, weight_map, checkpoint.path)
        notices += self._fit_the_base(states, checkpoint.path)
        notices += self._fit_the_place_in_the_data(states)
        if self._keeps_the_weights:
            del states["model"]
        self._manager.load(states, checkpoint, to_native)
        if saved_by != state.backend.name:
            _log.info(
                "Taking over a run from the %s backend. Dropout draws other numbers here.", saved_by
            )
        for notice in notices:
            _log.warning("%s", notice)
        self._warn_if_inexact(checkpoint)

    def _own_part(self, values: Any, tag: dict[str, Any]) -> Any:
        """A hook may keep a sharded array under any name. A weight of its shape shows how."""
        model, arrays = self._state.model, self._state.backend.arrays
        if not (model.is_sharded and tag.get("sharded")) or isinstance(values, Shard):
            return values
        parts = (part_like(weight, values, arrays) for weight in model.state().values())
        return next(filter(None, parts), values)

    def _fitted(
        self, states: layout.States, weight_map: Any, path: Path
    ) -> tuple[layout.States, list[str]]:
        """Return states that fit the model and the optimizer, and notices. Or refuse them."""
        state, optimizers, notices = self._state, self._state.optimizers, list[str]()
        if weight_map is None and states["backend"] == state.backend.name:
            problems = model_problems(state.model, states["model"])
        elif state.model.is_sharded:
            problems = [
                "a sharded run cannot take over from a twin, so do that in one process first"
            ]
        else:
            try:
                states, notices = adapt(states, state.backend, state.model, optimizers, weight_map)
                problems = shape_problems(state.model, states["model"])
            except (CheckpointError, PairingError) as error:
                problems = [str(error).removesuffix(".")]
        if problems := problems or optimizer_problems(optimizers, layout.optimizer_entries(states)):
            raise IncompatibleCheckpoint(
                f"{path} does not fit this run: {'; '.join(problems)}. Nothing was changed. For a "
                "new run, choose another work_dir; to take only the weights, use nt.load_weights."
            )
        return states, notices

    def _fit_the_base(self, states: layout.States, path: Path) -> list[str]:
        """Verify the weights that the file leaves out, and keep their stand-ins from loading."""
        state, left_out = self._state, states["frozen"]
        if left_out is None:
            notice = (
                "This run has saved its frozen weights, which may exist nowhere else, so it goes "
                "on saving them. checkpoint_frozen=False applies to a new run."
            )
            return [] if state.checkpoint_frozen else [notice]
        if left_out and state.model.is_sharded:
            raise IncompatibleCheckpoint(
                f"{path} lacks its frozen weights, which a sharded run cannot verify. Take its "
                "weights with nt.load_weights before you shard the model, and start a new run."
            )
        if left_out and not self._keeps_the_weights:
            is_starting = state.phase is Phase.LOADING  # Then all ranks will get rank 0's weights.
            is_judge = state.strategy.rank == 0 or not is_starting
            problem = base_problem(state.model, left_out) if is_judge else None
            if is_starting:
                problem = state.strategy.all_gather(problem, "verifying the base weights")[0]
            if problem:
                raise IncompatibleCheckpoint(
                    f"{path} does not fit this run: {problem}. Nothing was changed. For a new "
                    "run, choose another work_dir."
                )
        states["model"] = {
            name: each for name, each in states["model"].items() if name not in left_out
        }
        return []

    def _fit_the_place_in_the_data(self, states: layout.States) -> list[str]:
        stream, data, progress, notices = self._state.stream, states["data"], states["progress"], []
        changes_backend = states["backend"] != self._state.backend.name
        if changes_backend and not stream.can_continue(data, states["backend"]):
            data["mark"] = {}
            notices.append(
                "The loader is of another kind than the run's, so the rest of this epoch may "
                "hold other samples. nt.data.Loader is the same on both backends."
            )
        if data["length"] != stream.length:
            if progress["num_iters_completed_in_epoch"]:
                notices.append(
                    f"An epoch had {data['length']} batches when this checkpoint was saved, and "
                    f"has {stream.length} now. Epoch {progress['num_epochs_completed']} starts "
                    "again from its first batch."
                )
            progress["num_iters_completed_in_epoch"] = 0
            data.update(position=0, mark={}, waiting=False)
        return notices

    def _warn_if_inexact(self, checkpoint: Checkpoint) -> None:
        state, saved_ranks = self._state, layout.num_ranks(checkpoint)
        if state.progress.is_finished or self._has_warned_of_inexactness:
            return
        if saved_ranks != state.strategy.world_size:
            reason: str | None = (
                f"the number of ranks was {saved_ranks} and is now {state.strategy.world_size}. "
                "That changes the random numbers, and the batch unless batch_size has been "
                "changed to make up for it."
            )
        elif len(checkpoint.tree["processes"]) < saved_ranks:
            reason = "rank 0 saved the file by itself, without the other ranks' random state."
        elif not (reason := state.progress.caveat) and (reason := state.stream.caveat()):
            reason += " nt.data.Loader resumes exactly."
        if reason:
            self._has_warned_of_inexactness = True
            _log.warning("This resume may not be exact: %s", reason)
