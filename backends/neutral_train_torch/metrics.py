"""torchmetrics' metrics and collections."""

from collections.abc import Sequence
from contextlib import ExitStack
from typing import Any

import torch

from neutral_train.backend.contracts import StatefulMetric
from neutral_train.backend.helpers import attribute, map_leaves


def has_state(metric: object) -> bool:
    return all(callable(getattr(metric, name, None)) for name in ("update", "compute", "reset"))


class TorchMetric(StatefulMetric):
    def __init__(self, native: Any) -> None:
        self._native = native
        native.reset()

    def update(self, output: Any, targets: Sequence[Any]) -> None:
        parts = self._native.modules()
        device = next((part.device for part in parts if hasattr(part, "device")), "cpu")

        def place(leaf: Any) -> Any:
            return leaf.to(device) if isinstance(leaf, torch.Tensor) else leaf

        if type(self._native).__name__ == "Perplexity" and output.ndim == 2:
            output, targets = output[None], [targets[0][None]]  # It takes only sequences.
        self._native.update(*map_leaves(place, [output, *targets]))

    def result(self) -> Any:
        with ExitStack() as undo:
            for part in self._native.modules():  # Or it would wait for the other ranks' state.
                undo.enter_context(attribute(part, "_to_sync", False))
            return self._native.compute()
