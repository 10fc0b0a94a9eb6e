"""The metrics of `mx.metric` and GluonCV."""

import inspect
from collections.abc import Sequence
from typing import Any

from neutral_train.backend.contracts import StatefulMetric


class MXNetMetric(StatefulMetric):
    def __init__(self, native: Any) -> None:
        self._native = native
        self._takes_boxes = "pred_bboxes" in inspect.signature(native.update).parameters
        native.reset()

    def update(self, output: Any, targets: Sequence[Any]) -> None:
        outputs = list(output) if isinstance(output, (list, tuple)) else [output]
        if not self._takes_boxes:
            self._native.update(list(targets), outputs)
            return
        # As GluonCV's detectors and data sets have them. A row is a box, its class and a flag.
        (classes, scores, boxes), (rows,) = outputs, targets
        difficult = rows[:, :, 5:6] if rows.shape[2] > 5 else None
        self._native.update(boxes, classes, scores, rows[:, :, :4], rows[:, :, 4:5], difficult)

    def result(self) -> Any:
        names, values = self._native.get()
        if isinstance(names, str):
            return values
        if isinstance(names, (list, tuple)):
            return dict(zip(names, values, strict=True))
        return {"pixAcc": names, "mIoU": values}  # GluonCV's SegmentationMetric gives no names.
