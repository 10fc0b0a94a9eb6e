"""Each rank holds the whole model. An update equals one process's on all their samples."""

import math
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, suppress

from neutral_train.backend.contracts import Backend, Model, Optimizer
from neutral_train.distributed.communicator import LocalCommunicator
from neutral_train.distributed.replicas import Replicas
from neutral_train.distributed.shares import weighted_means
from neutral_train.distributed.strategy import BatchResult, Failure, Strategy, Value, Vote
from neutral_train.errors import DistributedError, UsageError
from neutral_train.utils.checks import listing


class DataParallel(Strategy):
    def __init__(
        self,
        communicator: LocalCommunicator,
        backend: Backend,
        model: Model,
        optimizers: Sequence[Optimizer],
    ) -> None:
        super().__init__(communicator)
        self._arrays, self._model, self._optimizers = backend.arrays, model, optimizers
        self._sync = backend.grad_sync(model, optimizers, communicator)
        self._replicas = Replicas(communicator, backend.arrays, model, optimizers)

    def start(self) -> None:
        self._sync.start()
        self._replicas.wrapped_by_user = self._sync.users_own()
        self._replicas.start_from_rank_0()
        self._deferred = self._model.deferred_names()
        self._num_manual_steps = 0

    def vote(self, own: Vote, purpose: str) -> Vote:
        rates = [optimizer.rates.get_rates() for optimizer in self._optimizers]
        votes, all_rates = zip(*self.all_gather((own, rates), purpose), strict=True)
        if rates != all_rates[0]:  # A plateau schedule may have had its metric on rank 0 only.
            for optimizer, first in zip(self._optimizers, all_rates[0], strict=True):
                optimizer.rates.set_rates(first)
        return Vote(
            stop=any(vote.stop for vote in votes),
            signal=next((vote.signal for vote in votes if vote.signal), None),
            periodic_checkpoint=any(vote.periodic_checkpoint for vote in votes),
            saves=list(dict.fromkeys(save for vote in votes for save in vote.saves)),
        )

    def agree_on_failure(self, error: BaseException, own: Failure, is_in_step: bool) -> Failure:
        # In a step the others may be waiting inside a reduction, where they cannot hear of it.
        is_worth_a_wait = own.can_save and not is_in_step
        is_abort = isinstance(error, KeyboardInterrupt)
        if not is_abort and self.communicator.share_failure(error, is_worth_a_wait):
            with suppress(DistributedError):
                can_save, in_stop, counts, signals = zip(
                    *self.all_gather(own, "a failure"), strict=True
                )
                if all(can_save) and len(set(counts)) == 1:
                    return Failure(True, any(in_stop), counts[0], next(filter(None, signals), None))
        return own._replace(can_save=False)

    def iteration_scope(self, before_step: Callable[[], None]) -> AbstractContextManager[object]:
        return self._sync.before_each_step(before_step)

    def batch_scope(self, ends_window: bool, iteration: int) -> AbstractContextManager[object]:
        if (
            self._replicas.wrapped_by_user
        ):  # The user's wrapper may wait in forward, past our timeout.
            self.all_gather(None, f"the start of iteration {iteration}")
        return self._sync.batch_scope(ends_window)

    def explaining_waits(self, iteration: int) -> AbstractContextManager[object]:
        return self.communicator.waiting_for(f"the gradients of iteration {iteration}")

    def share_new_weights(self, iteration: int) -> bool:
        if not self._deferred:
            return False
        own = sorted(self._deferred - self._model.deferred_names())
        names_by_rank = self.all_gather(own, f"the deferred weights of iteration {iteration}")
        with self._arrays.no_gradients():
            self._replicas.share(names_by_rank)
        self._deferred = self._model.deferred_names()
        return any(names_by_rank)

    def prepare_backward(self, losses: Value) -> Value:
        return self._sync.prepare_backward(losses)

    def reduce_gradients(self, weight: float = 1.0, without: Sequence[Optimizer] = ()) -> None:
        self._sync.average(weight, without)

    def reduce_losses(
        self, own: BatchResult, weights: Sequence[float], iteration: int
    ) -> BatchResult:
        results = self.all_gather(own, f"the losses of iteration {iteration}")
        faults = (
            f"{result.fault} on rank {rank}"
            for rank, result in enumerate(results)
            if result.fault and weights[rank]
        )
        # The gradients are alike unless a hook has touched them. Any rank's fault counts.
        readings = [result.reading for result in results]
        bad = (r for r in readings if r.bad_gradients or r.bad_watched or not math.isfinite(r.norm))
        means = weighted_means([result.losses for result in results], weights)
        return BatchResult(means, next(faults, None), next(bad, readings[0]))

    def share_statistics(self) -> None:
        self._sync.share_statistics()

    def after_manual_step(self, iteration: int) -> None:
        self.all_gather(None, f"the end of iteration {iteration}")  # Any failure shows here.
        self.share_new_weights(iteration)
        self.share_statistics()
        self._num_manual_steps += 1
        # Ever more seldom: another optimizer may begin late.
        if self._num_manual_steps.bit_count() == 1 and (names := self._replicas.differing()):
            raise UsageError(
                f"After your train_one_iter, {listing(names)} differ between the ranks. Give the "
                "Trainer all optimizers, as a list, or call self.average_gradients() before each "
                "step of another one."
            )
