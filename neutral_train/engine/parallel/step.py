"""A step of several ranks: it equals one process's step on all their samples."""

import math
from collections.abc import Callable, Mapping
from typing import Any

from neutral_train.backend.contracts import Array, Backend, Communicator, Model, Reading, Statistics
from neutral_train.data.splitting import fingerprint, may_be_whole, not_split
from neutral_train.distributed.shares import weighted_means
from neutral_train.engine.guard import fault_in_losses
from neutral_train.engine.parallel.weights import SharedWeights
from neutral_train.engine.step import Step, as_numbers
from neutral_train.engine.stream import BatchStream
from neutral_train.errors import UsageError
from neutral_train.utils.checks import listing


class ParallelStep(Step):
    def connect(
        self, ranks: Communicator, backend: Backend, model: Model, stream: BatchStream
    ) -> None:
        self._ranks, self._arrays, self._model, self._stream = ranks, backend.arrays, model, stream
        self._sync = backend.grad_sync(model, self._optimizer, ranks)
        self._weights = SharedWeights(ranks, backend.arrays, model, self._optimizer)
        self._is_stepping = self._had_own_batch = False
        self._batch: Any = None

    def start(self, statistics: Statistics) -> None:
        self._sync.start()
        self._weights.left_alone = self._sync.users_own()
        self._weights.start_from_rank_0()
        self._deferred = self._model.deferred_names()
        self._must_compare_batches = may_be_whole(self._stream.source, unless_told=True)
        self._num_own_steps = 0
        super().start(statistics)

    def _at(self, what: str) -> str:
        return f"{what} of iteration {self._progress.cur_iter}"

    def iterate(self, train_one_iter: Callable[[], None]) -> None:
        """Run the Trainer's method, which may be a step of the user's own."""
        self._has_run, self._batch = False, None
        if self._num_own_steps:  # Another rank's loader may fail while this one's forward runs.
            self._statistics.remember()
            self._is_open = True
        with self._sync.before_each_step(self._before_optimizer_step):
            train_one_iter()
        if self._has_run:
            return
        self._is_open, self.has_begun_update = False, True
        self._share_newborn(self._ranks.exchange(self._newborn(), self._at("the end")))
        self._sync.share_statistics()
        self._num_own_steps += 1
        # Ever more seldom: another optimizer may begin late.
        if self._num_own_steps.bit_count() == 1 and (names := self._weights.differing()):
            raise UsageError(
                f"After your train_one_iter, {listing(names)} differ between the ranks. Call "
                "self.average_gradients() before each step of another optimizer."
            )

    def _before_optimizer_step(self) -> None:
        if not self._is_stepping:
            self.average_gradients()

    def note_batch(self, batch: Any, on_host: Any) -> None:
        super().note_batch(batch, on_host)
        self._batch = batch

    def _weight_of(self, batch: Any, num_values: int | None = None) -> float:
        return 0 if self._stream.gave_a_stand_in else super()._weight_of(batch, num_values)

    def _meet(self, weight: float, batch: Any, purpose: str) -> tuple[list[float], list[Any]]:
        """Return each rank's weight, and the names of its deferred weights that are born."""
        own = weight, self._newborn(), fingerprint(batch) if self._must_compare_batches else None
        weights, newborn, prints = map(list, zip(*self._ranks.exchange(own, purpose), strict=True))
        self._must_compare_batches = False
        if prints[0] is not None and len(set(prints)) == 1 and all(weights):
            raise not_split("Every rank got the same batch")
        return weights, newborn

    def average_gradients(self) -> None:
        weight = 1 if self._batch is None else self._weight_of(self._batch)
        weights, newborn = self._meet(weight, self._batch, "average_gradients()")
        self.has_begun_update = True
        with self._arrays.no_gradients():  # Now, or their decay would differ in the optimizer.
            self._share_newborn(newborn)
        self._sync.average(weight and weight * len(weights) / sum(weights))

    def run(self, batch: Any) -> None:
        self._has_run = self.has_ever_run = True
        had_one = bool(self._window) and self._had_own_batch
        self._had_own_batch = had_one or not self._stream.gave_a_stand_in
        if self._weights.left_alone:  # The user's wrapper may wait in forward, without our timeout.
            self._ranks.exchange(None, self._at("the start"))
        scope = self._sync.batch_scope(self._progress.ends_window)
        with self._ranks.waiting_for(self._at("the gradients")), scope:
            super().run(batch)

    def _forward(self, batch: Any) -> tuple[dict[str, Array], float, float]:
        while True:
            losses = self._sync.forward(lambda: self.objective.losses(batch))
            weight = self._weight_of(batch, self.objective.num_values)
            # Before backward, where a rank that has failed would leave the others waiting.
            self._shares, newborn = self._meet(weight, batch, self._at("the forward pass"))
            if not self._share_newborn(newborn):
                return losses, weight * len(self._shares), sum(self._shares)
            if not self._window:  # That pass used weights that no longer exist.
                self._statistics.restore()

    def _newborn(self) -> list[str]:
        return sorted(self._deferred - self._model.deferred_names()) if self._deferred else []

    def _share_newborn(self, names_by_rank: list[Any]) -> bool:
        """Deferred weights get their values in a forward pass, and each rank draws its own."""
        if not any(names_by_rank):
            return False
        self._weights.share(names_by_rank)
        self._deferred = self._model.deferred_names()
        return True

    def _settle(self, factor: float) -> None:
        super()._settle(factor)
        self._sync.average()

    def _update(self, losses: Mapping[str, Array]) -> None:
        self._is_stepping = True
        try:
            super()._update(losses)
        finally:
            self._is_stepping = False
        if not self._had_own_batch:  # A stand-in, seen again and again, would skew them.
            self._statistics.restore()
        self._sync.share_statistics()

    def _note(self, losses: Mapping[str, Array], reading: Reading) -> Reading:
        own = (as_numbers(losses, reading.values), reading._replace(values=[]))
        everyone = self._ranks.exchange(own, self._at("the losses"))
        faults = (
            f"{fault} on rank {rank}"
            for rank, (numbers, _) in enumerate(everyone)
            if self._shares[rank] and (fault := fault_in_losses(numbers))
        )
        means = weighted_means([each for each, _ in everyone], self._shares)
        factor = sum(self._shares) if self._weigh.is_summed else 1
        self._record({name: mean * factor for name, mean in means.items()}, next(faults, None))
        # The gradients are alike unless a hook has touched them. Any rank's fault counts.
        readings = [theirs for _, theirs in everyone]
        faulty = (
            r for r in readings if r.bad_gradients or r.bad_watched or not math.isfinite(r.norm)
        )
        return next(faulty, readings[0])
