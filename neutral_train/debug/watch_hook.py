"""Watches layers during training."""

import logging
from contextlib import ExitStack

import numpy as np

from neutral_train.debug.finding import Finding
from neutral_train.debug.watcher import Patterns, Watch
from neutral_train.engine.progress import Progress
from neutral_train.hooks import HookBase, LoggerHook
from neutral_train.utils.checks import check_bool, check_int

_log = logging.getLogger("neutral_train")


class WatchHook(HookBase):
    """Every `period` updates, writes the layers' statistics and histograms to TensorBoard.

    It warns once of each vanishing, exploding or dead layer, and keeps those in `findings`.

    Args:
        layers: Paths or patterns of the layers, as for `watch`.
        period: In updates.
        histograms: False writes only the statistics.
    """

    priority = 1

    def __init__(
        self, layers: Patterns = "*", period: int = 50, *, histograms: bool = True
    ) -> None:
        self._patterns = [layers] if isinstance(layers, str) else list(layers)
        self._period = check_int("period", period, 1)
        self._histograms = check_bool("histograms", histograms)
        self._listening = ExitStack()
        self._watch: Watch | None = None
        self.findings: list[Finding] = []

    def before_train(self) -> None:
        Watch(self.trainer.model, self._patterns)  # A bad pattern should fail now.

    def before_iter(self) -> None:
        state = self.trainer.run_state
        if self.watches(state.progress) and state.strategy.rank == 0:
            self._watch = Watch(self.trainer.model, self._patterns)
            self._listening.enter_context(self._watch._listening())

    def watches(self, progress: Progress) -> bool:
        return progress.ends_window and progress.num_updates_completed % self._period == 0

    def after_backward(self) -> None:
        self._finish()

    def after_update(self) -> None:
        self._finish()  # A step of the user's own has no `after_backward`.

    def on_exception(self, error: BaseException) -> None:
        self._stop_listening()
        self._watch = None

    def _stop_listening(self) -> None:
        """Each of these hooks has wrapped the one before it, so the last must let go first."""
        for hook in reversed(list(self.trainer.run_state.hooks)):
            if isinstance(hook, WatchHook):
                hook._listening.close()

    def _finish(self) -> None:
        watched, self._watch = self._watch, None
        if watched is None:
            return
        self._stop_listening()
        watched._read_parameters()
        self._write(watched)
        for finding in watched.findings:
            if not any(_subject(finding) == _subject(known) for known in self.findings):
                self.findings.append(finding)
                _log.warning("At iteration %d: %s", self.trainer.cur_iter, finding.message)

    def _write(self, watched: Watch) -> None:
        logger, step = self.trainer.run_state.hooks.first(LoggerHook), self.trainer.cur_iter
        for (kind, name), figures in watched.statistics().items():
            for figure, value in figures.items():
                logger.add_scalar(f"{kind}_{figure}/{name}", value, step)
        with logger.tensorboard() as writer:
            for kind, name, values in watched._arrays() if self._histograms else ():
                if (finite := values[np.isfinite(values)]).size:
                    writer.add_histogram(f"{kind}/{name}", finite, step, bins=_edges(finite))


def _edges(values: "np.typing.NDArray[np.float64]") -> "np.typing.NDArray[np.float64]":
    low, high = float(values.min()), float(values.max())
    margin = max(high - low, abs(high) * 1e-3, 1e-30) / 1000
    return np.linspace(low - margin, high + margin, 65)


def _subject(finding: Finding) -> tuple[str, str]:
    """The same trouble in the same place, whatever its size."""
    return finding.check, finding.message.partition(": ")[0]
