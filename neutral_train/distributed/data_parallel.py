"""Each rank holds the whole model. An update equals one process's on all their samples."""

import math
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, suppress

from neutral_train.backend.contracts import Array, Backend, Model, Optimizer, Reading
from neutral_train.distributed.communicator import LocalCommunicator
from neutral_train.distributed.replicas import Replicas
from neutral_train.distributed.strategy import Failure, Strategy, Value, Vote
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
        self.weighs_late, self._is_reducing = self._sync.carries_losses, False

    def vote(self, own: Vote, purpose: str) -> Vote:
        rates = [optimizer.rates.get_rates() for optimizer in self._optimizers]
        answers = self.meet([own, rates], purpose)
        if rates != answers[0][1]:  # A plateau schedule may have had its metric on rank 0 only.
            for optimizer, first in zip(self._optimizers, answers[0][1], strict=True):
                optimizer.rates.set_rates(first)
        votes = [Vote(*vote) for vote, _ in answers]
        return Vote(
            stop=any(vote.stop for vote in votes),
            signal=next((vote.signal for vote in votes if vote.signal), None),
            periodic_checkpoint=any(vote.periodic_checkpoint for vote in votes),
            saves=list(dict.fromkeys(tuple(save) for vote in votes for save in vote.saves)),
            watches_next_window=any(vote.watches_next_window for vote in votes),
        )

    def agree_on_failure(self, error: BaseException, own: Failure, is_in_step: bool) -> Failure:
        # The others may be waiting inside a reduction, where they cannot hear of it.
        may_be_deaf = is_in_step and (self._is_reducing or not self.weighs_late)
        is_worth_a_wait, self._is_reducing = own.can_save and not may_be_deaf, False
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
        if self._replicas.wrapped_by_user:  # It may wait in forward, past our timeout.
            self.meet(None, f"the start of iteration {iteration}")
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

    @property
    def overlaps(self) -> bool:
        return self._sync.overlaps

    def before_meeting(self) -> None:
        self._sync.before_meeting()

    def start_reducing(self, weight: float) -> None:
        self._is_reducing = True
        self._sync.start_averaging(weight)

    def finish_backward(self) -> None:
        self._sync.finish_backward()

    def reduce_gradients(self, weight: float = 1.0, without: Sequence[Optimizer] = ()) -> None:
        self._is_reducing = True
        self._sync.average(weight, without)
        self._is_reducing = False

    def reduce_with_losses(self, weight: float, losses: Sequence[Array]) -> Array:
        self._is_reducing = True
        rows = self._sync.average_with_losses(weight, losses)
        self._is_reducing = False
        return rows

    def combine(self, readings: Sequence[Reading]) -> Reading:
        """The gradients are alike unless a hook has touched them. Any rank's fault counts."""
        bad = (r for r in readings if r.bad_gradients or r.bad_watched or not math.isfinite(r.norm))
        return next(bad, readings[0])

    def share_statistics(self) -> None:
        self._sync.share_statistics()

    def after_manual_step(self, iteration: int) -> None:
        self.meet(None, f"the end of iteration {iteration}")  # Any failure shows here.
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
