"""Puts other weights into a model whose training has ended, and remembers its own."""

from collections.abc import Collection
from typing import Any

from neutral_train.engine.state import RunState
from neutral_train.storage import nested_state
from neutral_train.weights.left_out import Fingerprints, fingerprints


class WeightSwap:
    """Build it before the weights change, and call `complete` after."""

    def __init__(self, state: RunState, untouched: Collection[str]) -> None:
        self._model, self._arrays, self._progress = (
            state.model,
            state.backend.arrays,
            state.progress,
        )
        weights = self._model.state()
        changing = {id(value) for name, value in weights.items() if name not in untouched}
        self.own: dict[str, Any] = nested_state.copied(
            {name: value for name, value in weights.items() if id(value) in changing}
        )
        self._swapped_in: tuple[int, Fingerprints] | None = None

    def complete(self) -> None:
        self._swapped_in = self._present()

    @property
    def holds(self) -> bool:
        """False once the user has put yet other weights in, which are then the ones to train."""
        return self._swapped_in == self._present()

    def undo(self) -> None:
        self._model.load_state(self.own)

    def _present(self) -> tuple[int, Fingerprints]:
        weights = self._model.state().items()
        own = {n: a for n, a in weights if n in self.own and self._arrays.is_array(a)}
        arrays = {name: self._arrays.local(array) for name, array in own.items()}
        return self._progress.num_iters_completed, fingerprints(arrays)
