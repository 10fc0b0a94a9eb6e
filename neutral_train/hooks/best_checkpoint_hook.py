"""Keeps the checkpoint with the best value of a metric."""

import logging
import re
from pathlib import Path
from typing import Any

from neutral_train.hooks._best_so_far import BestSoFar

__all__ = ["BestCheckpointHook"]

_log = logging.getLogger("neutral_train")


class BestCheckpointHook(BestSoFar):
    """Saves `ckpt_dir/best.safetensors` whenever `metric` improves. `mode` is "min" or "max".

    A Trainer's further hooks of this kind save `best_METRIC.safetensors`, unless they are given a
    `file_name`. Retention never deletes these files.
    """

    def __init__(self, metric: str, mode: str, *, file_name: str | None = None) -> None:
        super().__init__(metric, mode)
        self._file_name = file_name
        self._has_saved = False

    @property
    def file_name(self) -> str:
        if self._file_name is not None:
            return self._file_name
        if self.trainer._hooks.first(BestCheckpointHook) is self:
            return "best.safetensors"
        metric = re.sub(r"[^\w.-]", "_", self._readings.metric)
        return f"best_{metric}.safetensors"

    def _on_reading(self, improved: bool) -> None:
        if improved:
            if not self._has_saved:
                work_dir = Path(self.trainer.work_dir)
                self.trainer._checkpointer.set_aside_if_abandoned(self.file_name, work_dir)
                self._has_saved = True
            # At once, even inside an accumulation window: these are the weights that were judged.
            self.trainer._checkpointer.save(self.file_name)
            _log.info(
                "Best %s so far, %.4g: saved %s.", self._readings.metric, self.best, self.file_name
            )

    def load_state_dict(self, state: dict[str, Any]) -> None:
        super().load_state_dict(state)
        self._has_saved = False
