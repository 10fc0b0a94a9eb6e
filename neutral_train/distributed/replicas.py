"""Gives every rank the same weights, and checks that they stay so."""

import zlib
from collections.abc import Collection, Sequence
from typing import Any

import numpy as np

from neutral_train.backend.contracts import Arrays, Communicator, Model, Optimizer
from neutral_train.errors import UsageError
from neutral_train.utils.checks import listing


class Replicas:
    def __init__(
        self, ranks: Communicator, arrays: Arrays, model: Model, optimizers: Sequence[Optimizer]
    ) -> None:
        self.wrapped_by_user: set[str] = set()
        self._ranks, self._arrays, self._model, self._optimizers = ranks, arrays, model, optimizers

    def _state(self) -> dict[str, Any]:
        state = self._model.state().items()
        return {
            n: a for n, a in state if self._arrays.is_array(a) and n not in self.wrapped_by_user
        }

    def start_from_rank_0(self) -> None:
        state = self._state()
        layouts = self._ranks.exchange(
            {name: f"{tuple(array.shape)} {array.dtype}" for name, array in state.items()},
            "comparing the models",
        )
        known = self._ranks.exchange(list(self._model.state_shapes()), "comparing the models")
        for rank, theirs in enumerate(layouts):
            names = [name for name in theirs if layouts[0].get(name, theirs[name]) != theirs[name]]
            if names := names + sorted(set(known[0]) ^ set(known[rank])):
                raise UsageError(
                    f"The models of ranks 0 and {rank} differ in {listing(names)}. Every rank "
                    "must build the same model."
                )
        self.share([list(layout) for layout in layouts])
        outside = [a for each in self._optimizers for a in each.state().get("outside", {}).values()]
        values = [self._arrays.to_numpy(array) for array in outside]
        first = self._ranks.exchange(None if self._ranks.rank else values, "sharing the weights")[0]
        device = self._model.device
        self._arrays.assign(
            outside, [self._arrays.from_numpy(each, device) for each in first or ()]
        )

    def share(self, names_by_rank: Sequence[Collection[str]]) -> None:
        """Send each entry from the first rank that lists it."""
        ranks, state, sent = self._ranks, self._state(), set[str]()
        for source, names in enumerate(names_by_rank):
            if not (names := [name for name in names if name not in sent]):
                continue
            sent.update(names)
            own = {
                n: self._arrays.to_numpy_briefly(state[n]) for n in names if ranks.rank == source
            }
            forms = {name: (values.shape, values.dtype) for name, values in own.items()}
            forms = ranks.exchange(forms, "sharing the weights")[source]
            received = {}
            for name, form in forms.items():
                buffer = np.array(own[name], order="C") if own else np.empty(*form)
                ranks.broadcast(buffer, source, "sharing the weights")
                if not own:
                    received[name] = buffer
            if received:
                self._model.load_state(received)

    def differing(self) -> list[str]:
        state, names = self._state(), self._model.parameters()
        own = {
            name: zlib.crc32(self._arrays.to_numpy_briefly(state[name]).tobytes())
            for name in names
            if name in state
        }
        everyone = self._ranks.exchange(own, "comparing the weights")
        return [name for name in names if len({theirs.get(name) for theirs in everyone}) > 1]
