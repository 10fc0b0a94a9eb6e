"""The metrics of `mx.metric` and GluonCV."""

import inspect
from collections.abc import Sequence
from typing import Any

from mxnet import metric, nd

from neutral_train.backend.contracts import StatefulMetric
from neutral_train_mxnet.numpy_mode import classic, on_classic_views

# These average their value over the updates, so they are given the whole set in one.
_BY_BATCH = (
    *(metric.F1, metric.MCC, metric.PearsonCorrelation),
    *(metric.MAE, metric.MSE, metric.RMSE, metric.CustomMetric),
)


class MXNetMetric(StatefulMetric):
    def __init__(self, native: metric.EvalMetric) -> None:
        self._native = native
        self._takes_boxes = "pred_bboxes" in inspect.signature(native.update).parameters
        parts = native.metrics if isinstance(native, metric.CompositeEvalMetric) else [native]
        self._needs_all = any(isinstance(part, _BY_BATCH) for part in parts)
        self._held: dict[Any, list[Any]] = {}  # Batches that can be joined, by their shapes.
        native.reset()

    def update(self, output: Any, targets: Sequence[Any]) -> None:
        outputs = list(output) if isinstance(output, (list, tuple)) else [output]
        if self._needs_all:
            batch = [[array.copy() for array in arrays] for arrays in (targets, outputs)]
            shapes = tuple(array.shape[1:] for array in (*targets, *outputs))
            self._held.setdefault(shapes, []).append(batch)
            return
        if not self._takes_boxes:
            _update(self._native, list(targets), outputs)
            return
        # As GluonCV's detectors and data sets have them. A row is a box, its class and a flag.
        (classes, scores, boxes), (rows,) = outputs, targets
        difficult = rows[:, :, 5:6] if rows.shape[2] > 5 else None
        _update(self._native, boxes, classes, scores, rows[:, :, :4], rows[:, :, 4:5], difficult)

    def result(self) -> Any:
        for batches in self._held.values():
            _update(self._native, *map(_joined, zip(*batches, strict=True)))
        names, values = self._native.get()
        if isinstance(names, str):
            return values
        if isinstance(names, (list, tuple)):
            return dict(zip(names, values, strict=True))
        return {"pixAcc": names, "mIoU": values}  # GluonCV's SegmentationMetric gives no names.


def _update(native: metric.EvalMetric, *arguments: Any) -> None:
    """MXNet's and GluonCV's own metrics take classic arrays, even in NumPy mode."""
    update = type(native).update
    if update is metric.CompositeEvalMetric.update:
        for part in native.metrics:
            _update(part, *arguments)
    elif update.__module__.partition(".")[0] in ("mxnet", "gluoncv"):
        native.update(*map(classic, arguments))
    else:
        native.update(*arguments)


@on_classic_views
def _concatenate(*arrays: nd.NDArray) -> nd.NDArray:
    return nd.concatenate(list(arrays))


def _joined(batches: Sequence[Sequence[nd.NDArray]]) -> list[nd.NDArray]:
    return [_concatenate(*arrays) for arrays in zip(*batches, strict=True)]
