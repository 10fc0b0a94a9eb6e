"""The files of the best few checkpoints.

The best has the plain name, such as best.safetensors, and the others best.iter_N.safetensors. Each
file says which iteration it holds, so they can be put in order again wherever a kill has left them.
"""

import glob
import os
import shutil
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from neutral_train.errors import CheckpointError
from neutral_train.storage import checkpoint_file
from neutral_train.utils.files import atomic_write


@dataclass(frozen=True)
class BestFiles:
    best: Path

    def numbered(self, iteration: int) -> Path:
        return self.best.with_stem(f"{self.best.stem}.iter_{iteration}")

    def found(self) -> dict[int, Path]:
        """Return the files by iteration. One that has both names is given under the plain one."""
        return {iteration: path for path, iteration in self._iterations().items()}

    def _iterations(self) -> dict[Path, int]:
        iterations = {}
        for path in [*self.best.parent.glob(f"{glob.escape(self.best.stem)}.iter_*"), self.best]:
            with suppress(CheckpointError):
                file = checkpoint_file.read_outline(path)
                iteration = file.tree["progress"]["num_iters_completed"] - 1
                is_in_place = path in (self.best, self.numbered(iteration))
                if is_in_place and file.header.is_own_name(path.name):
                    iterations[path] = iteration
        return iterations

    def give_way(self) -> None:
        """Give the best file its second name, so that it stays when a better one replaces it."""
        if (iteration := self._iterations().get(self.best)) is None:
            return
        self.numbered(iteration).unlink(missing_ok=True)
        try:
            os.link(self.best, self.numbered(iteration))
        except OSError:  # The file system has no hard links.
            with atomic_write(self.numbered(iteration)) as partial:
                shutil.copyfile(self.best, partial)

    def arrange(self, ranking: Sequence[int]) -> None:
        """Keep the files of these iterations, which all exist, with the first as the best."""
        if ranking and (first := self.found()[ranking[0]]) != self.best:
            self.give_way()
            first.replace(self.best)
        for path, iteration in self._iterations().items():
            if path != self.best and iteration not in ranking[1:]:
                path.unlink()

    def left_out(self) -> set[str]:
        """Return the frozen weights that the best file has neither values nor an average for."""
        tree = checkpoint_file.read_outline(self.best).tree
        states = (state for state in tree["hooks"].values() if isinstance(state, dict))
        averages = (state["averages"] for state in states if state.get("starts_from_weights"))
        return set(tree.get("frozen") or ()).difference(*averages)
