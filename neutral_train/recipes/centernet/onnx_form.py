"""`Detector.detect` as an ONNX graph, from a photograph's pixels to its boxes."""

import numpy as np

from neutral_train.recipes import OnnxGraph
from neutral_train.recipes.centernet.boxes import Array
from neutral_train.recipes.centernet.detector import Detector
from neutral_train.recipes.centernet.inputs import DEVIATION, MEAN, PADDING
from neutral_train.recipes.centernet.maps import STRIDE
from neutral_train.recipes.centernet.views import View


def write(g: OnnxGraph, detector: Detector, threshold: float, is_capped: bool) -> None:
    size, images = np.array(detector.inputs.size), g.images()
    sides = g.cast(g.Shape(images, start=1, end=3), np.float64)
    scale = g.ReduceMin(g.Div(size.astype(np.float64), sides))
    fitted = g.Max(g.Round(g.Mul(sides, scale)), np.array(1.0))
    corner = g.Round(g.Div(g.Sub(size.astype(np.float64), fitted), np.array(2.0)))
    batch = _letterboxed(g, images, size, g.cast(fitted, np.int64), g.cast(corner, np.int64))
    heatmap, sizes, offsets = _maps(g, detector, g.Div(g.Sub(batch, MEAN), DEVIATION))

    def for_corners(down_and_across: str) -> str:
        return str(g.cast(g.Gather(down_and_across, [1, 0, 1, 0]), np.float32))

    boxes = g.Sub(_boxes(g, sizes, offsets, size // STRIDE), for_corners(corner))
    boxes = g.Min(g.Relu(g.Mul(boxes, for_corners(g.Div(sides, fitted)))), for_corners(sides))
    scores = _peaks(g, heatmap)
    if is_capped:
        num_cells = len(detector.classes) * int(size.prod()) // STRIDE**2
        best, _ = g.TopK(g.Flatten(scores), [min(detector.settings.top_k, num_cells)], outputs=2)
        least = g.Unsqueeze(g.ReduceMin(best, [1]), [2])
        scores = g.Where(g.Less(scores, least), 0.0, scores)
    starts, ends = g.Split(boxes, axis=2, num_outputs=2, outputs=2)
    has_area = g.Greater(g.ReduceMin(g.Sub(ends, starts), [2], keepdims=0), 0.0)
    scores = g.Where(g.Unsqueeze(has_area, [1]), scores, 0.0)
    overlap = min(float(detector.settings.nms), 1.0)
    kept = g.NonMaxSuppression(boxes, scores, [2**31 - 1], [overlap], [float(threshold)])
    _write_outputs(g, kept, boxes, scores, detector.classes)


def _letterboxed(g: OnnxGraph, images: str, size: Array, fitted: str, corner: str) -> str:
    margins = g.Concat(corner, g.Sub(g.Sub(size, fitted), corner), axis=0)
    # Pad fills with one number, so each channel's grey is taken off first.
    padded = g.Pad(g.Sub(g.resized(images, fitted), PADDING), margins, None, [2, 3])
    return str(g.Reshape(g.Add(padded, PADDING), [-1, 3, *size.tolist()]))


def _maps(g: OnnxGraph, detector: Detector, batch: str) -> list[str]:
    """All views go through the network as one batch, so that the file holds it once."""
    views, size = detector.views, detector.inputs.size
    joined = g.Concat(*(_view_of(g, view, batch) for view in views), axis=0)
    outputs = g.network(detector.model, joined, (3, *(side + views[0].margin for side in size)))
    parts = [g.Split(each, num_outputs=len(views), outputs=len(views)) for each in outputs]
    seen = [_restored(g, view, maps, size) for view, *maps in zip(views, *parts, strict=True)]
    return [g.Mean(*each) for each in zip(*seen, strict=True)]


def _view_of(g: OnnxGraph, view: View, batch: str) -> str:
    padded = str(g.Pad(batch, np.transpose(view.padding).ravel().tolist(), None, [2, 3]))
    return _mirrored(g, padded) if view.is_mirrored else padded


def _restored(g: OnnxGraph, view: View, maps: list[str], size: tuple[int, int]) -> list[str]:
    if view.is_mirrored:
        sign, start = np.array([[-1, 1], [1, 0]], np.float32)[:, :, None, None]  # 1 - x, and y.
        maps = [_mirrored(g, each) for each in (*maps[:2], g.Add(g.Mul(maps[2], sign), start))]
    starts, ends = np.transpose(view.window(size)).tolist()
    return [g.Slice(each, starts, ends, [2, 3]) for each in maps]


def _mirrored(g: OnnxGraph, planes: str) -> str:
    return str(g.Slice(planes, [-1], [-(2**31)], [3], [-1]))


def _peaks(g: OnnxGraph, heatmap: str) -> str:
    """Return scores of (batch, classes, cells), which are 0 away from a peak."""
    around = g.MaxPool(heatmap, kernel_shape=[3, 3], pads=[1] * 4)
    return str(g.Reshape(g.Where(g.Equal(heatmap, around), heatmap, 0.0), [0, 0, -1]))


def _boxes(g: OnnxGraph, sizes: str, offsets: str, grid: Array) -> str:
    """Return each cell's box in pixels of the input, as (batch, cells, 4)."""
    centres = g.Add(offsets, np.indices(grid.tolist(), np.float32)[::-1])
    halves = g.Mul(sizes, 0.5)
    corners = g.Mul(g.Concat(g.Sub(centres, halves), g.Add(centres, halves), axis=1), float(STRIDE))
    return str(g.Transpose(g.Reshape(corners, [0, 4, -1]), perm=[0, 2, 1]))


def _write_outputs(g: OnnxGraph, kept: str, boxes: str, scores: str, classes: list[str]) -> None:
    """`kept` has a row of image, class and cell for each object."""
    found = g.GatherND(scores, kept)
    best_first, order = g.TopK(found, g.Shape(found), outputs=2)
    kept = g.Gather(kept, order)
    labels = g.Gather(kept, 1, axis=1)
    g.output("boxes", g.GatherND(boxes, g.Gather(kept, [0, 2], axis=1)), np.float32, ["objects", 4])
    g.output("scores", best_first, np.float32, ["objects"])
    g.output("labels", labels, np.int64, ["objects"])
    g.output("names", g.Gather(np.array(classes, object), labels), object, ["objects"])
    g.output("image_indices", g.Gather(kept, 0, axis=1), np.int64, ["objects"])
