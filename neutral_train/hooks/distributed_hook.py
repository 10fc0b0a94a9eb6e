"""Tells samplers which epoch it is."""

from neutral_train.backend.registry import backend_of
from neutral_train.engine.progress import Progress
from neutral_train.hooks.base import HookBase

__all__ = ["DistributedHook"]


class DistributedHook(HookBase):
    """Calls `set_epoch` on the loader, its samplers and its dataset before each pass."""

    _announced: int | None = None

    def before_train(self) -> None:
        self._announced = None

    def before_epoch(self) -> None:
        self._announce()

    def before_iter(self) -> None:
        self._announce()

    def on_stream_restart(self) -> None:
        self._announce()

    def watches(self, progress: Progress) -> bool:
        return False

    def _announce(self) -> None:
        epoch = self.trainer.run_state.progress.cur_epoch
        if epoch == self._announced:
            return
        self._announced = epoch
        loader = self.trainer.data_loader
        backend = backend_of(loader)
        parts = [loader, getattr(loader, "sampler", None), getattr(loader, "dataset", None)]
        parts.append(self.trainer.run_state.stream.source)
        parts += backend.samplers(loader) if backend else []
        for part in {id(part): part for part in parts}.values():
            if callable(set_epoch := getattr(part, "set_epoch", None)):
                set_epoch(epoch)
