"""Brings the batches' weights and losses together from all ranks, and logs the losses.

With the library's own step the ranks meet once an update. They tell each other their weights and
the names of their losses, and the values then travel with the gradients. Otherwise they meet before
each backward pass for the weights, and again for the losses.
"""

from collections.abc import Iterator, Sequence
from typing import Any

from neutral_train.backend.contracts import Array, Reading
from neutral_train.backend.values import to_float
from neutral_train.distributed.shares import weighted_means
from neutral_train.engine.guard import fault_in_losses
from neutral_train.engine.objective import TOTAL_LOSS
from neutral_train.engine.stages import is_users_hook
from neutral_train.engine.state import RunState
from neutral_train.engine.window import Turn, Window

Losses = dict[str, float]


class Tally:
    def __init__(self, state: RunState) -> None:
        self._state = state
        self._total: tuple[int, float] | None = None  # An iteration, and the loss of its turns.

    def meet(self, own: Any, place: str) -> list[Any]:
        """Return each rank's `own`. If any watches this iteration, all do from now on."""
        state = self._state
        is_watched = state.is_watched or (state.progress.ends_window and state.stop_requested)
        purpose = f"{place} of iteration {state.progress.cur_iter}"
        answers = state.strategy.meet([own, is_watched], purpose)
        state.is_watched = any(flag for _, flag in answers)
        return [each for each, _ in answers]

    def announce(self, window: Window) -> None:
        """The one meeting of ranks that have each scaled their batches by themselves."""
        if window.rank_losses is not None or not (turns := window.unread()):
            return
        state = self._state
        state.strategy.before_meeting()
        hooks = state.hooks.listening_to("after_backward") if state.is_watched else ()
        own = [turn.weight for turn in turns], _outlines(turns), any(map(is_users_hook, hooks))
        weights, outlines, have_hooks = zip(*self.meet(own, "the forward pass"), strict=True)
        for turn, of_ranks in zip(turns, zip(*weights, strict=True), strict=True):
            turn.weigh(list(of_ranks))
        # Such a hook may spoil a gradient, or fail, on one rank. They must meet again after it.
        window.rank_losses = [] if any(have_hooks) else list(map(_in_full, outlines))

    def to_send(self, window: Window) -> list[Array]:
        """This rank's row: the sum of its total losses, and then each that it has announced."""
        counted = [each for turn in window.unread() for each in turn.unread if each[2]]
        first, *others = [loss for name, loss, _ in counted if name == TOTAL_LOSS] or [0.0]
        own = [loss for _, loss, _ in counted if not isinstance(loss, float)]
        width = max(
            sum(value is None for outline in outlines for value in outline.values())
            for outlines in window.rank_losses or ()
        )
        with self._state.backend.arrays.no_gradients():
            return [sum(others, first), *own, *[0.0] * (width - len(own))]

    def take(self, window: Window, reading: Reading, is_logged: bool = True) -> Reading:
        """Log the window's unread losses. Return the reading to judge the update by."""
        state, turns = self._state, window.unread()
        if window.rank_losses:
            for turn, by_rank in zip(turns, _received(window.rank_losses, reading), strict=True):
                turn.unread = []
                self._log(turn, by_rank, is_logged)
            return reading
        values = iter(reading.values)
        own = [turn.take_losses(values) for turn in turns]
        if state.strategy.world_size == 1:
            for turn, losses in zip(turns, own, strict=True):
                self._log(turn, [losses], is_logged)
            return reading
        purpose = f"the losses of iteration {state.progress.cur_iter}"
        weights = [turn.own_weights[0] for turn in turns]
        answers = state.strategy.meet([own, weights, reading[1:]], purpose)
        for number, turn in enumerate(turns):
            if window.num_apart > 1:
                turn.weigh([theirs[number] for _, theirs, _ in answers])
            self._log(turn, [theirs[number] for theirs, _, _ in answers], is_logged)
        return state.strategy.combine([Reading([], *theirs) for _, _, theirs in answers])

    def take_earlier(self, window: Window) -> None:
        """Log what the window's earlier iterations have left unread. Ranks would have to meet."""
        state = self._state
        for turn in window.unread() if state.strategy.world_size == 1 else ():
            if turn.iteration < state.progress.cur_iter:
                values = (to_float(TOTAL_LOSS, array) for array in turn.unread_arrays())
                self._log(turn, [turn.take_losses(values)], is_logged=True)
                self.log_total_loss()

    def _log(self, turn: Turn, by_rank: Sequence[Losses], is_logged: bool) -> None:
        state, weights = self._state, turn.rank_weights
        if len(by_rank) == 1:
            losses, fault = by_rank[0], fault_in_losses(by_rank[0])
            if fault and turn.is_empty is not None and turn.is_empty():
                turn.weight = weights[0] = 0  # It is a mean over no labels.
        else:
            losses, faults = weighted_means(by_rank, weights), map(fault_in_losses, by_rank)
            named = (f"{each} on rank {n}" for n, each in enumerate(faults) if each and weights[n])
            fault = next(named, None)
        if any(weights) and fault:  # Not logged: it would spoil every average.
            turn.fault = fault
        elif any(weights) and losses:
            factor = sum(weights) if state.batch_weight.is_summed else 1
            turn.loss = losses[TOTAL_LOSS] * factor
            for name, value in losses.items() if is_logged else ():
                state.metrics.loss_names[name] = None
                if name != TOTAL_LOSS:
                    state.metrics.record(name, value * factor, turn.iteration)
            if is_logged:
                self._add_to_total(turn)

    def _add_to_total(self, turn: Turn) -> None:
        if self._total is not None and self._total[0] != turn.iteration:
            self.log_total_loss()
        self._total = turn.iteration, turn.loss + (self._total[1] if self._total else 0)

    def log_total_loss(self) -> None:
        """An iteration has one, however many turns it has had."""
        if self._total is not None:
            (iteration, loss), self._total = self._total, None
            self._state.metrics.record(TOTAL_LOSS, loss, iteration)


def _outlines(turns: Sequence[Turn]) -> list[Any]:
    """Each turn's losses by name, with None for an array. 0 repeats the turn before."""
    full = [
        {name: x if isinstance(x, float) else None for name, x, counts in turn.unread if counts}
        for turn in turns
    ]
    return [0 if n and [*a.items()] == [*full[n - 1].items()] else a for n, a in enumerate(full)]


def _in_full(outlines: list[Any]) -> list[Any]:
    for number, outline in enumerate(outlines):
        outlines[number] = outlines[number - 1] if outline == 0 else outline
    return outlines


def _received(rank_losses: list[Any], reading: Reading) -> Iterator[list[Losses]]:
    """Yield each turn's losses by rank."""
    width = len(reading.values) // len(rank_losses)
    rows = [iter(reading.values[n * width + 1 : (n + 1) * width]) for n in range(len(rank_losses))]
    for outlines in zip(*rank_losses, strict=True):
        yield [
            {name: next(row) if value is None else value for name, value in outline.items()}
            for outline, row in zip(outlines, rows, strict=True)
        ]
