"""Takes a run's batches from its stream to the model's device, on a GPU one ahead."""

from contextlib import suppress
from time import perf_counter
from typing import Any

from neutral_train.engine.passes import END
from neutral_train.engine.placement import Placement
from neutral_train.engine.state import RunState


class Feeder:
    def __init__(self, state: RunState, is_own_step: bool) -> None:
        arrays, has_targets = state.backend.arrays, state.objective.loss_fn is not None
        self._state, self._place = state, Placement.for_model(arrays, state.model, has_targets)
        self._ahead: tuple[Any, Any] = END, None
        self._seconds_ahead = 0.0
        # A seed that is derived for each step would reach the loader in another order.
        keeps_order = not (is_own_step or state.seeding.derives_seeds)
        is_open_ended = state.progress.by_epoch and state.progress.epoch_len is None
        self.sends_ahead = (
            keeps_order and not is_open_ended and arrays.sends_ahead(state.model.device)
        )

    def next_batch(self) -> tuple[Any, Any]:
        """Return it as the loader gave it, and on the device."""
        state, started = self._state, perf_counter() - self._seconds_ahead
        (sent, placed), self._ahead, self._seconds_ahead = self._ahead, (END, None), 0.0
        with state.backend.profiled("data"):
            if (on_host := state.stream.next_batch()) is not sent:
                placed = self._place(on_host)
        state.seeding.derive_next()
        state.metrics.record("data_time", perf_counter() - started, state.progress.cur_iter)
        return on_host, placed

    def send_next(self) -> None:
        """The device is busy with a backward pass, and the host is about to wait for it."""
        state, progress, started = self._state, self._state.progress, perf_counter()
        if progress.is_last_iter or progress.ends_epoch or state.stop_requested:
            return
        if state.is_watched and not state.stream.has_workers:
            return  # A hook may change the data set, or draw from the generators that it uses.
        with state.backend.profiled("data"):
            if (on_host := state.stream.look_ahead()) is not END:
                with suppress(Exception):  # It is raised again in its own iteration.
                    self._ahead = on_host, self._place(on_host)
        self._seconds_ahead = perf_counter() - started
