"""A step of several ranks: it equals one process's step on all their samples."""

import logging
import math
import zlib
from collections.abc import Callable, Mapping
from typing import Any

from neutral_train._checks import listing
from neutral_train._loss_shapes import IGNORED_LABEL
from neutral_train._nested import leaves
from neutral_train._parallel.weights import SharedWeights
from neutral_train.backend.contracts import Array, Backend, Communicator, Model, Reading, Statistics
from neutral_train.distributed._shares import weighted_means
from neutral_train.engine._guard import fault_in_losses
from neutral_train.engine._sample_count import count_samples
from neutral_train.engine._step import Step, as_numbers
from neutral_train.engine._stream import BatchStream

_log = logging.getLogger("neutral_train")


class ParallelStep(Step):
    def connect(
        self, ranks: Communicator, backend: Backend, model: Model, stream: BatchStream
    ) -> None:
        self._ranks, self._arrays, self._model, self._stream = ranks, backend.arrays, model, stream
        self._sync = backend.grad_sync(model, self._optimizer, ranks)
        self._weights = SharedWeights(ranks, backend.arrays, model, self._optimizer)
        self._is_stepping, self._own_samples = False, 1

    def start(self, statistics: Statistics) -> None:
        self._sync.start()
        self._weights.left_alone = self._sync.users_own()
        self._weights.start_from_rank_0()
        self._deferred = self._model.deferred_names()
        self._has_compared_batches = self._has_warned_of_drift = False
        self._num_own_steps = 0
        super().start(statistics)

    def _at(self, what: str) -> str:
        return f"{what} of iteration {self._progress.cur_iter}"

    def iterate(self, train_one_iter: Callable[[], None]) -> None:
        """Run the Trainer's method, which may be a step of the user's own."""
        self._has_run, self._own_samples = False, 1
        with self._sync.before_each_step(self._before_optimizer_step):
            train_one_iter()
        if self._has_run:
            return
        self._share_newborn(self._ranks.exchange(self._newborn(), self._at("the end")))
        self._sync.share_statistics()
        self._num_own_steps += 1
        # Ever more seldom: another optimizer may begin late.
        is_due = self._num_own_steps.bit_count() == 1 and not self._has_warned_of_drift
        if is_due and (names := self._weights.differing()):
            self._has_warned_of_drift = True
            _log.warning(
                "After your train_one_iter, %s differ between the ranks. Call "
                "self.average_gradients() before each step of another optimizer.",
                listing(names),
            )

    def _before_optimizer_step(self) -> None:
        if not self._is_stepping:
            self.average_gradients()

    def note_batch(self, batch: Any) -> None:
        self._own_samples = 0 if self._stream.gave_a_stand_in else count_samples(batch)

    def average_gradients(self) -> None:
        everyone = self._ranks.exchange((self._own_samples, self._newborn()), "average_gradients()")
        counts, newborn = map(list, zip(*everyone, strict=True))
        with self._arrays.no_gradients():
            self._share_newborn(
                newborn
            )  # Now, or their decay would differ in the optimizer's state.
        self._sync.average(self._own_samples * len(counts) / sum(counts))

    def run(self, batch: Any) -> None:
        self._has_run = True
        if self._weights.left_alone:  # The user's wrapper may wait in forward, without our timeout.
            self._ranks.exchange(None, self._at("the start"))
        scope = self._sync.batch_scope(self._progress.ends_window)
        with self._ranks.waiting_for(self._at("the gradients")), scope:
            super().run(batch)

    def _forward(self, batch: Any) -> tuple[dict[str, Array], float, int]:
        count = self._own_samples
        terms = count and self._num_terms(batch, count)
        fingerprint = None if self._has_compared_batches else self._fingerprint(batch)
        while True:
            losses = self._sync.forward(lambda: self.objective.losses(batch))
            # Before backward, where a rank that has failed would leave the others waiting.
            everyone = self._ranks.exchange(
                (count, terms, self._newborn(), fingerprint), self._at("the forward pass")
            )
            counts, all_terms, newborn, fingerprints = map(list, zip(*everyone, strict=True))
            if not self._share_newborn(newborn):
                break
            if not self._window:  # That pass used weights that no longer exist.
                self._statistics.restore()
        self._warn_if_alike(fingerprints)
        self._shares = all_terms if any(all_terms) else counts
        weight = len(counts) * sum(counts) * self._shares[self._ranks.rank] / sum(self._shares)
        return losses, weight, sum(counts)

    def _num_terms(self, batch: Any, num_samples: int) -> int:
        """Count what this rank's loss is a mean of. Cross-entropy leaves ignored labels out."""
        has_labels = self.objective.loss_fn == "cross_entropy" and isinstance(batch, (list, tuple))
        if not (has_labels and len(batch) == 2 and self._arrays.is_array(batch[1])):
            return num_samples
        return int((self._arrays.to_numpy(batch[1]) != IGNORED_LABEL).sum())

    def _newborn(self) -> list[str]:
        return sorted(self._deferred - self._model.deferred_names()) if self._deferred else []

    def _share_newborn(self, names_by_rank: list[Any]) -> bool:
        """Deferred weights get their values in a forward pass, and each rank draws its own."""
        if not any(names_by_rank):
            return False
        self._weights.share(names_by_rank)
        self._deferred = self._model.deferred_names()
        return True

    def _fingerprint(self, batch: Any) -> int | None:
        arrays = [self._arrays.to_numpy(a) for a in leaves(batch) if self._arrays.is_array(a)]
        return zlib.crc32(b"".join(array.tobytes() for array in arrays)) if arrays else None

    def _warn_if_alike(self, fingerprints: list[Any]) -> None:
        self._has_compared_batches = True
        if len(set(fingerprints)) == 1 and fingerprints[0] is not None:
            _log.warning(
                "Every rank got the same batch, so more ranks add nothing. Split the data with "
                "nt.data.Loader or a DistributedSampler."
            )

    def _settle(self, factor: float) -> None:
        super()._settle(factor)
        self._sync.average()

    def _update(self, losses: Mapping[str, Array]) -> None:
        self._is_stepping = True
        try:
            super()._update(losses)
        finally:
            self._is_stepping = False
        self._sync.share_statistics()

    def _note(self, losses: Mapping[str, Array], reading: Reading) -> Reading:
        own = (as_numbers(losses, reading.values), reading._replace(values=[]))
        everyone = self._ranks.exchange(own, self._at("the losses"))
        faults = (
            f"{fault} on rank {rank}"
            for rank, (numbers, _) in enumerate(everyone)
            if self._shares[rank] and (fault := fault_in_losses(numbers))
        )
        self._record(
            weighted_means([each for each, _ in everyone], self._shares), next(faults, None)
        )
        # The gradients are alike unless a hook has touched them. Any rank's fault counts.
        readings = [theirs for _, theirs in everyone]
        faulty = (
            r for r in readings if r.bad_gradients or r.bad_watched or not math.isfinite(r.norm)
        )
        return next(faulty, readings[0])
