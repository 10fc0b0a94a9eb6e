"""When a checkpoint is written. The manager collects it; storage/checkpoint_file.py writes it."""

import os
from collections.abc import Callable, Sequence
from typing import NamedTuple

from neutral_train.backend.patching import attribute
from neutral_train.checkpoint.manager import CheckpointManager
from neutral_train.engine.state import Phase, RunState
from neutral_train.errors import UsageError


class SaveRequest(NamedTuple):
    name: str
    is_best: bool
    judged_averages: bool  # The score was that of an EMAHook's weights.
    waits_for_update: bool


class Saver:
    def __init__(
        self, state: RunState, manager: CheckpointManager, save_checkpoint: Callable[[str], None]
    ) -> None:
        self._state, self._manager, self._save_checkpoint = state, manager, save_checkpoint
        self._requests: list[SaveRequest] = []
        self._saved_at: int | None = None
        self._periodic_name: str | None = None  # While it passes through `save_checkpoint`.
        self.before_a_save: Callable[[], None] = lambda: None

    def save(self, name: str, is_best: bool = False, judged_averages: bool = False) -> None:
        """Write now, or at the loop's next vote if the state is not yet whole."""
        state = self._state
        if not (self._manager.has_folder or os.path.isabs(name)):
            raise UsageError(
                f"Cannot save {name!r}: with work_dir=None there is no folder for it. Give an "
                "absolute path, or a work_dir."
            )
        is_mid_update = state.phase is Phase.STEP or state.progress.num_iters_in_window > 0
        # The best are the weights that were judged, so they cannot wait for the next update.
        request = SaveRequest(name, is_best, judged_averages, is_mid_update and not is_best)
        # A hook may ask on one rank only, and the file needs the state of all.
        needs_others = state.strategy.world_size > 1 and name != self._periodic_name
        will_vote = state.phase not in (Phase.IDLE, Phase.LOADING, Phase.FAILED)
        if request.waits_for_update or (needs_others and will_vote):
            self._requests.append(request)
        else:
            self.before_a_save()
            self._write(request)

    @property
    def has_requests(self) -> bool:
        return bool(self._requests)

    def ready(self) -> list[SaveRequest]:
        ends_window = self._state.progress.ends_window
        return [each for each in self._requests if ends_window or not each.waits_for_update]

    def write_requested(self, requests: Sequence[SaveRequest]) -> None:
        """On every rank, with the requests of all."""
        state, unfinished = self._state, self._state.progress.unfinished
        self._requests = [each for each in self._requests if each not in requests]
        if state.phase is Phase.AFTER_UPDATE and state.checkpoint_requested:
            # A run that resumes from these files must still write the periodic one.
            state.progress.unfinished = state.hooks.cursor_at_end()
        try:
            self._manager.gather()
            for request in requests:
                self._write(request)
        finally:
            state.progress.unfinished = unfinished

    def drop_requests_of_update(self) -> None:
        self._requests = [each for each in self._requests if not each.waits_for_update]

    def write_leftovers(self) -> None:
        """After a failure the ranks vote no more, so rank 0 writes what it was asked for."""
        requests, self._requests = self._requests, []
        for request in requests:
            self._write(request)

    def gather(self) -> None:
        if self._manager.has_folder:
            self._manager.gather()

    @property
    def is_saved(self) -> bool:
        """Whether a stop or a failure has nothing to write. That is always so without a folder."""
        done = self._state.progress.num_iters_completed
        return done in (self._saved_at, self._state.start_iter) or not self._manager.has_folder

    def answer_request(self) -> None:
        self._state.checkpoint_requested = False  # As the file must record it.
        try:
            if self._manager.has_folder:
                self.save_periodic()
        except BaseException:
            self._state.checkpoint_requested = True  # Calling train() again tries again.
            raise

    def save_periodic(self) -> str:
        """On every rank, through the method that a subclass may extend. Return the file's name."""
        progress = self._state.progress
        if progress.by_epoch and not progress.num_iters_completed_in_epoch:
            name = f"epoch_{progress.num_epochs_completed - 1}.safetensors"
        else:
            name = f"iter_{progress.num_iters_completed - 1}.safetensors"
        self.gather()
        with attribute(self, "_periodic_name", name):
            self._save_checkpoint(name)
        self._saved_at = progress.num_iters_completed
        return name

    def _write(self, request: SaveRequest) -> None:
        state = self._state
        if state.strategy.is_sharded and state.phase is Phase.FAILED:
            raise UsageError(
                f"Cannot save {request.name!r}: a sharded model needs every rank, and after a "
                "failure they meet no more. The last update has been saved, if it could be."
            )
        if state.strategy.rank:
            self._manager.help_to_save()
            return
        self._manager.folder(rescan=state.phase is Phase.IDLE)
        state.backend.arrays.synchronize()  # A queued update that fails must not be saved as made.
        state.hooks.call("before_checkpoint")
        self._manager.save(
            request.name,
            notes={"is_best": request.is_best, "judged_averages": request.judged_averages},
            is_periodic=request.name == self._periodic_name,
            # Inside a window the gradients are not saved, so an earlier file is the better start.
            is_resumable=not state.progress.num_iters_in_window,
        )
