"""The random numbers of a run."""

from collections.abc import Iterable
from typing import Any

from neutral_train.backend.contracts import Backend
from neutral_train.backend.random_state import seed_python_and_numpy
from neutral_train.backend.registry import imported_backends
from neutral_train.utils.seeds import derive_seed


class Seeding:
    """Seeds a run's start, and derives each iteration's seed for generators that cannot be read.

    The first iteration keeps the generator as the user left it. So deferred weights start as in a
    plain loop, and without a `seed` the user's own seeding still decides the run.
    """

    def __init__(self, seed: int | None, backends: Iterable[Backend | None], rank: int) -> None:
        self.seed = seed
        self._rank = rank
        in_use = dict.fromkeys(backend.arrays for backend in backends if backend is not None)
        self._unreadable = [a for a in in_use if not a.can_read_random_state]
        self.derives_seeds = bool(self._unreadable)
        self._base: int | None = None
        self._iteration = self._num_derived = 0

    def start_run(self) -> None:
        self._base = None
        if self.seed is not None:
            _seed_everything(derive_seed(self.seed, self._rank) if self._rank else self.seed)

    def join_run(self, iteration: int) -> None:
        """For a rank that the checkpoint does not know: rank 0's numbers must not be repeated."""
        _seed_everything(derive_seed(self.seed or 0, "joined", self._rank, iteration))

    def begin_iter(self, iteration: int) -> None:
        self._iteration, self._num_derived = iteration, 0
        self.derive_next()

    def derive_next(self) -> None:
        """Make what follows independent of what was drawn before, say by a loader."""
        if self._base is not None:
            self._num_derived += 1
            seed = derive_seed(self._base, self._rank, self._iteration, self._num_derived)
            for arrays in self._unreadable:
                arrays.seed_next_draw(seed)

    def end_step(self) -> None:
        if self._base is None and self._unreadable:
            drawn = [arrays.draw_seed() for arrays in self._unreadable if self.seed is None]
            self._base = derive_seed(*drawn) if self.seed is None else self.seed
        self.derive_next()

    def end_run(self) -> None:
        for arrays in self._unreadable:
            arrays.seed_next_draw(None)

    def state_dict(self) -> dict[str, Any]:
        return {"base": self._base}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._base = state["base"]


def _seed_everything(seed: int) -> None:
    seed_python_and_numpy(seed)
    for backend in imported_backends():
        backend.arrays.seed(seed)
