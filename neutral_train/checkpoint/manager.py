"""Saves a run's named states, and loads them back. storage/checkpoint_file.py writes the file."""

import os
from collections.abc import Callable, Mapping
from contextlib import ExitStack, nullcontext, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

from neutral_train.checkpoint import layout
from neutral_train.checkpoint.folder import CheckpointFolder
from neutral_train.checkpoint.gathering import Gathering
from neutral_train.distributed.strategy import Strategy
from neutral_train.errors import CheckpointError
from neutral_train.storage import nested_state
from neutral_train.storage.checkpoint_file import Checkpoint, Header


class Stateful(Protocol):
    def state_dict(self) -> Any: ...
    def load_state_dict(self, state: Any, /) -> None: ...


@dataclass
class NamedState:
    """One part of a checkpoint. Without `load_state_dict`, it only describes the run."""

    state_dict: Callable[[], Any]
    load_state_dict: Callable[[Any], None] = lambda state: None
    per_rank: bool = False  # Else every rank loads rank 0's.
    may_refuse: bool = False  # Loading runs the user's code, so it comes first and can be undone.

    @classmethod
    def of(cls, part: Stateful, **options: bool) -> "NamedState":
        return cls(part.state_dict, part.load_state_dict, **options)


class CheckpointManager:
    def __init__(
        self,
        states: Mapping[str, NamedState],
        find_folder: Callable[[], Path | None],
        strategy: Strategy,
    ) -> None:
        self._states, self._find_folder, self._strategy = states, find_folder, strategy
        self._folder: CheckpointFolder | None = None
        self._other_ranks: dict[int, list[nested_state.Encoded]] = {}  # By iteration; only one.
        self.writer = os.urandom(8).hex()  # Tells this Trainer's files from another's.
        # Which of the folder's files are this run's:
        self._past: set[Header] = set()  # Those that lead up to the present state.
        self._has_started = False
        self.owns_the_folder = False  # It has started there, or loaded one of its files.
        self.newest_is_own = False  # It has written the newest, or resumed from it.

    @property
    def has_folder(self) -> bool:
        return self._find_folder() is not None

    def folder(self, rescan: bool = False) -> CheckpointFolder:
        if rescan or self._folder is None or self._folder.path != self._find_folder():
            self._folder = CheckpointFolder(self._find_folder())
        return self._folder

    def gather(self) -> None:
        """On every rank: collect what the others hold, for what rank 0 saves in this iteration."""
        if self._strategy.world_size > 1:
            own = {name: each.state_dict() for name, each in self._states.items() if each.per_rank}
            others = layout.gather_ranks(own, self._strategy)
            self._other_ranks = {own["progress"]["num_iters_completed"]: others}

    def save(
        self, name: str, *, notes: Mapping[str, bool], is_periodic: bool, is_resumable: bool
    ) -> None:
        """On rank 0, with what `gather` has collected in this iteration, if anything.

        `is_resumable` lets a later `train` pick this file by itself. `notes` join the states.
        """
        states = {name: each.state_dict() for name, each in self._states.items()}
        others = self._other_ranks.get(states["progress"]["num_iters_completed"], [])
        tree = layout.to_file(states, others) | dict(notes)
        is_resumable = is_resumable and (self.owns_the_folder or not self.foreign_files())
        ranks = self._strategy.communicator
        with (
            Gathering(tree, ranks).asking()
            if self._strategy.is_sharded
            else nullcontext() as gather
        ):
            header = self.folder().save(name, tree, is_periodic, is_resumable, self.writer, gather)
        self._past.add(header)
        self.newest_is_own |= is_resumable and self.has_folder

    def help_to_save(self) -> None:
        """On the other ranks, while rank 0 saves: send it this rank's part of a sharded model."""
        if self._strategy.is_sharded:
            own = {n: each.state_dict() for n, each in self._states.items() if n != "experiment"}
            Gathering(layout.to_file(own, []), self._strategy.communicator).answer()

    def load(
        self, states: Mapping[str, Any], source: Checkpoint, to_native: nested_state.ToNative
    ) -> None:
        """`states` are known to fit. If the user's code refuses one, nothing has changed."""
        with ExitStack() as undo:
            for name, part in ((n, each) for n, each in self._states.items() if each.may_refuse):
                with suppress(Exception):  # A hook may have no state to give before it starts.
                    before = nested_state.copied(part.state_dict(), to_native)
                    undo.callback(part.load_state_dict, before)
                try:
                    part.load_state_dict(states[name])
                except Exception as error:
                    raise CheckpointError(
                        f"{source.path} does not fit this run: a hook, the schedule or the loader "
                        f"refused its state with {error!r}. Nothing was changed."
                    ) from error
            undo.pop_all()
        for name, part in self._states.items():
            if name in states and not part.may_refuse:
                part.load_state_dict(states[name])
        self._continue_from(source)

    def _continue_from(self, checkpoint: Checkpoint) -> None:
        folder = self.folder(rescan=True)
        self.owns_the_folder = checkpoint.path.parent.resolve() == (
            folder.path and folder.path.resolve()
        )
        last = checkpoint.header.sequence if self.owns_the_folder else -1
        self._past = {
            header
            for header in folder.of_the_run().values()
            if header.sequence <= last or (header in self._past and not self._has_started)
        }

    def take_the_folder(self) -> None:
        self._has_started = self.owns_the_folder = True

    def foreign_files(self) -> list[Path]:
        """Return the folder's checkpoints of another run, or of a future that is given up."""
        return [p for p, header in self.folder().of_the_run().items() if header not in self._past]
