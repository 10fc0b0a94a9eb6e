"""Puts a checkpoint back into a run."""

import logging
from contextlib import ExitStack, suppress
from typing import Any

from numpy.typing import NDArray

from neutral_train.backend import random_state
from neutral_train.backend.registry import imported_backends
from neutral_train.checkpoint import cross_backend_optimizer, nested_state
from neutral_train.checkpoint.cross_backend import CrossBackendWeights
from neutral_train.checkpoint.file_format import Checkpoint
from neutral_train.checkpoint.manager import Checkpointer
from neutral_train.checkpoint.validate import (
    holds_averages,
    model_problems,
    optimizer_problems,
    shape_problems,
)
from neutral_train.errors import CheckpointError, PairingError
from neutral_train.weights.weight_map import as_weight_map

_log = logging.getLogger("neutral_train")


class IncompatibleCheckpoint(CheckpointError):
    """The file is of another model or optimizer."""


class Restorer:
    def __init__(self, run: Checkpointer, checkpoint: Checkpoint) -> None:
        self._run, self._checkpoint = run, checkpoint
        self._saved_by = checkpoint.tree["backend"]

    def load(self, weight_map: Any = None) -> None:
        """Either everything is loaded, or nothing has changed."""
        own = self._own_part()
        if weight_map is None and self._saved_by == self._run.backend.name:
            weights, optimizer_state = (
                self._checkpoint.section("model"),
                self._checkpoint.section("optimizer"),
            )
            self._refuse_if(model_problems(self._run.model, weights))
            notices: list[str] = []
        else:
            weights, optimizer_state, notices = self._hand_over(weight_map, own)
        self._refuse_if(optimizer_problems(self._run.optimizer, optimizer_state))
        progress, data = own["progress"], own["data"]
        self._restart_epoch_if_resized(progress, data)
        # These run the user's code, which may refuse. The parts after them cannot fail.
        self._load_or_undo(
            (self._run.hooks, own["hooks"]),
            (self._run.scheduler(), self._checkpoint.section("scheduler")),
            (self._run.loop.stream, data),
        )
        if not self._run.keeps_the_weights:
            self._run.model.load_state(weights)
        self._run.optimizer.load_state(optimizer_state)
        self._run.step.load_state_dict(self._checkpoint.section("step"))
        self._run.metrics.load_state_dict(own["metrics"])
        self._run.loop.load_state_dict(progress)
        self._run.loop.seeding.load_state_dict(own["seeding"])
        if own["random"] is None or self._saved_by != self._run.backend.name:
            self._run.loop.seeding.join_run(progress["num_iters_completed"])
        if own["random"] is not None:
            random_state.restore(own["random"], imported_backends())
        self._run.switches.load_state_dict(own["switches"])
        self._run.hooks.evaluation_owners = own["evaluations"]
        self._run.note_loaded(self._checkpoint)
        for notice in notices:
            _log.warning("%s", notice)
        self._warn_if_inexact(self._caveat_of_ranks() or progress["caveat"])

    def _own_part(self) -> dict[str, Any]:
        """The top level is rank 0's. Another rank's entry holds what differs on that rank."""
        entries, rank = self._checkpoint.tree["processes"], self._run.launch.rank
        is_known = (
            rank < len(entries) and _num_ranks(self._checkpoint) == self._run.launch.world_size
        )
        part = {name: self._checkpoint.section(name) for name in ("progress", "metrics", "seeding")}
        for name in ("switches", "evaluations"):
            part[name] = self._checkpoint.section(name) if name in self._checkpoint.tree else {}
        part["hooks"] = self._checkpoint.section("hooks", self._to_native)
        entry = nested_state.join(
            entries[rank if is_known else 0], self._checkpoint.arrays, self._to_native
        )
        part["progress"].update(entry.pop("counters", {}))
        if "hooks" in entry:
            shared = {key: part["hooks"][key] for key in entry.pop("hooks_like_rank_0")}
            entry["hooks"].update(shared)
        if rank and not is_known:
            entry["random"], entry["data"]["mark"] = None, {}
        return {**part, **entry}

    def _caveat_of_ranks(self) -> str | None:
        saved, now = _num_ranks(self._checkpoint), self._run.launch.world_size
        if saved != now:
            return (
                f"the number of ranks was {saved} and is now {now}. That changes the random "
                "numbers, and the batch unless batch_size has been changed to make up for it."
            )
        if len(self._checkpoint.tree["processes"]) < saved:
            return "rank 0 saved the file by itself, without the other ranks' random state."
        return None

    def _load_or_undo(self, *parts: tuple[Any, Any]) -> None:
        with ExitStack() as undo:
            for part, state in parts:
                with suppress(Exception):  # A hook may have no state to give before it starts.
                    undo.callback(part.load_state_dict, self._copy(part.state_dict()))
                try:
                    part.load_state_dict(state)
                except Exception as error:
                    raise CheckpointError(
                        f"{self._checkpoint.path} does not fit this run: a hook, the schedule or "
                        f"the loader refused its state with {error!r}. Nothing was changed."
                    ) from error
            undo.pop_all()

    def _copy(self, state: Any) -> Any:
        tree, arrays = nested_state.split(state)
        return nested_state.join(
            tree, {key: a.copy() for key, a in arrays.items()}, self._to_native
        )

    def _warn_if_inexact(self, of_the_file: str | None) -> None:
        if self._run.loop.progress.is_finished or self._run.has_warned_of_inexactness:
            return
        reason = self._run.loop.stream.caveat()
        if reason:
            reason += " nt.data.Loader resumes exactly."
        if reason := of_the_file or reason:
            self._run.has_warned_of_inexactness = True
            _log.warning("This resume may not be exact: %s", reason)

    def _hand_over(self, weight_map: Any, own: dict[str, Any]) -> tuple[Any, Any, list[str]]:
        try:
            hand_over = CrossBackendWeights(
                self._checkpoint, self._run.backend, self._run.model, as_weight_map(weight_map)
            )
            weights = hand_over.weights()
            optimizer_state = cross_backend_optimizer.optimizer_state(
                hand_over, self._run.optimizer
            )
        except (CheckpointError, PairingError) as error:
            self._refuse_if([str(error).removesuffix(".")])
        self._refuse_if(shape_problems(self._run.model, weights))
        self._rename_averages(hand_over, own["hooks"])
        own["switches"] = hand_over.renamed_switches(own["switches"])
        notices = hand_over.notices
        if self._saved_by != self._run.backend.name:
            _log.info(
                "Taking over a run from the %s backend. Dropout draws other numbers here.",
                self._saved_by,
            )
            if not self._run.loop.stream.can_continue(own["data"], self._saved_by):
                own["data"]["mark"] = {}
                notices.append(
                    "The loader is of another kind than the run's, so the rest of this epoch may "
                    "hold other samples. nt.data.Loader is the same on both backends."
                )
        return weights, optimizer_state, notices

    def _rename_averages(self, hand_over: CrossBackendWeights, hooks: dict[str, Any]) -> None:
        model, arrays = self._run.model, self._run.backend.arrays
        wide_type = "float64" if model.float_type == "float64" else "float32"
        for key, state in self._checkpoint.section("hooks").items():
            if key in hooks and holds_averages(state, self._checkpoint.section("model")):
                hooks[key]["averages"] = {
                    name: arrays.from_numpy(values.astype(wide_type), model.device)
                    for name, values in hand_over.renamed(state["averages"]).items()
                }

    def _refuse_if(self, problems: list[str]) -> None:
        if problems:
            raise IncompatibleCheckpoint(
                f"{self._checkpoint.path} does not fit this run: {'; '.join(problems)}. Nothing "
                "was changed. For a new run, choose another work_dir; to take only the weights, "
                "use nt.load_weights."
            )

    def _restart_epoch_if_resized(self, progress: dict[str, Any], data: dict[str, Any]) -> None:
        length = self._run.loop.stream.length
        if data["length"] != length and progress["num_iters_completed_in_epoch"]:
            _log.warning(
                "An epoch had %s batches when this checkpoint was saved, and has %s now. "
                "Epoch %d starts again from its first batch.",
                *(data["length"], length, progress["num_epochs_completed"]),
            )
            progress["num_iters_completed_in_epoch"] = 0
        if data["length"] != length:
            data.update(position=0, mark={}, waiting=False)

    def _to_native(self, values: NDArray[Any], tag: dict[str, Any]) -> Any:
        backend = next(
            (b for b in imported_backends() if b.name == tag["native"]), self._run.backend
        )
        if tag["native"] == self._saved_by:  # It was the model's framework, so it is again.
            backend = self._run.backend
        on_host = tag["on_host"] or backend is not self._run.backend
        device = backend.arrays.resolve_device("cpu") if on_host else self._run.model.device
        return backend.arrays.from_numpy(values, device)


def _num_ranks(checkpoint: Checkpoint) -> int:
    return int(checkpoint.tree.get("launch", {}).get("ranks", 1))
