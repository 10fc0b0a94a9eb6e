"""Checkpoints of several ranks: all contribute, and only rank 0 touches the folder."""

import json
from dataclasses import replace
from typing import Any

import numpy as np

from neutral_train.checkpoint import file_format, nested_state
from neutral_train.checkpoint.file_format import Checkpoint
from neutral_train.checkpoint.manager import Checkpointer
from neutral_train.distributed.communicator import LocalCommunicator
from neutral_train.errors import UsageError
from neutral_train.utils.files import StrPath


class ParallelCheckpointer(Checkpointer):
    def connect(self, ranks: LocalCommunicator) -> None:
        self._ranks = ranks
        self.requested: list[str] = []
        # In a run, a hook may ask on one rank only. So a save waits for the ranks' next meeting.
        self.waits_for_meeting = False
        self._others: list[nested_state.Encoded] = []
        self._gathered_at = -1

    def save(self, name: str) -> None:
        if self.waits_for_meeting and name != self._periodic_name:
            self.requested.append(name)
        elif self._ranks.rank == 0:
            super().save(name)

    def serve(self, names: list[str]) -> None:
        self.requested = []
        for name in names if self._ranks.rank == 0 else ():
            super().save(name)

    def gather_states(self, after_failure: bool = False) -> None:
        """After a failure, each rank has got to its own place among the hooks."""
        ranks, hooks = self._ranks, self.hooks.state_dict()
        digests = {key: _digest(state) for key, state in hooks.items()}
        of_rank_0 = ranks.exchange(digests, "collecting each rank's state")[0]
        own = None
        if ranks.rank:  # A hook's state may be as large as the model, and is mostly the same.
            alike = [key for key in hooks if digests[key] == of_rank_0.get(key)]
            state = {
                **self._own_state(),
                "counters": (self.loop if after_failure else self.loop.progress).state_dict(),
                "seeding": self.loop.seeding.state_dict(),
                "metrics": self.metrics.state_dict(),
                "hooks": {key: state for key, state in hooks.items() if key not in alike},
                "hooks_like_rank_0": alike,
            }
            own = nested_state.split_at(f"processes/{ranks.rank}", state)
        self._others = list(filter(None, ranks.gather(own, 0, "collecting each rank's state")))
        self._gathered_at = self.loop.progress.num_iters_completed

    def _state(self, name: str) -> dict[str, Any]:
        state = super()._state(name)
        if self._gathered_at == self.loop.progress.num_iters_completed:
            state["processes"] += self._others
        return state

    def find(self, path: StrPath | None, auto_resume: bool, rescan: bool) -> Checkpoint | None:
        """At a run's start rank 0 reads and decides for all, so the hosts need not share a disk."""
        if not self.is_starting:
            return super().find(path, auto_resume, rescan)
        ranks, purpose = self._ranks, "reading the checkpoint"
        found, outline, refusal = None, None, None
        try:
            found = super().find(path, auto_resume, rescan) if ranks.rank == 0 else None
        except UsageError as error:
            refusal = error
        if (refusal := ranks.exchange(refusal, purpose)[0]) is not None:
            raise refusal
        if found is not None:
            forms = {key: (array.shape, array.dtype) for key, array in found.arrays.items()}
            outline = (replace(found, arrays={}), forms)
        if (outline := ranks.exchange(outline, purpose)[0]) is None:
            return None
        found = found or replace(
            outline[0], arrays={k: np.empty(*f) for k, f in outline[1].items()}
        )
        for array in found.arrays.values():
            ranks.broadcast(array, 0, purpose)
        return found


def _digest(state: Any) -> str:
    tree, arrays = nested_state.split_at("", state)
    return file_format.checksum({"state": json.dumps(tree)}, arrays)
