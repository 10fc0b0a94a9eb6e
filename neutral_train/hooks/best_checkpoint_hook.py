"""Keeps the checkpoint with the best value of a metric."""

import itertools
import logging
import re

from neutral_train.hooks.metric_monitor import MetricMonitor

__all__ = ["BestCheckpointHook"]

_log = logging.getLogger("neutral_train")


class BestCheckpointHook(MetricMonitor):
    """Saves `ckpt_dir/best.safetensors` whenever `metric` improves. Retention never deletes it.

    Args:
        metric: A logged name, such as one that an `EvalHook` gives.
        mode: "min" or "max": which is better.
        file_name: None is best.safetensors, or for further such hooks best_METRIC.safetensors.
    """

    def __init__(self, metric: str, mode: str, *, file_name: str | None = None) -> None:
        super().__init__(metric, mode)
        self._file_name = file_name

    @property
    def file_name(self) -> str:
        """The name of the file that this hook saves."""
        if self._file_name is not None:
            return self._file_name
        taken: list[str] = []
        for hook in self.trainer.run_state.hooks.of_kind(BestCheckpointHook):
            stem = "best_" + re.sub(r"[^\w.-]", "_", hook._reader.metric) if taken else "best"
            names = (f"{stem}{f'_{n}' * (n > 1)}.safetensors" for n in itertools.count(1))
            # Some file systems ignore case.
            name = hook._file_name or next(each for each in names if each.lower() not in taken)
            if hook is self:
                break
            taken.append(name.lower())
        return name

    def _on_reading(self, improved: bool) -> None:
        if improved:
            self.trainer.save_best_checkpoint(self.file_name)
            _log.info(
                "Best %s so far, %.4g: saved %s.", self._reader.metric, self.best, self.file_name
            )
