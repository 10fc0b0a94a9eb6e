"""Detectors' operators: anchors, targets, boxes, and pooling over regions."""

import inspect
from collections.abc import Callable
from typing import Any

from neutral_train_convert.helpers import detection, regions
from neutral_train_convert.operator import Operator, Result, rule
from neutral_train_convert.rules.common import tidy

_VARIANCES = (0.1, 0.1, 0.2, 0.2)


def _include(op: Operator, function: Callable[..., Any]) -> str:
    """Copy a helper, after the helpers that it calls."""
    source = inspect.getsource(function)
    for name, other in function.__globals__.items():
        if inspect.isfunction(other) and other is not function and f"{name}(" in source:
            _include(op, other)
    return op.helper(function)


def _call(op: Operator, function: Callable[..., Any], *inputs: object, **settings: Any) -> str:
    """Write a helper's call, without the settings that are its defaults."""
    known = inspect.signature(function).parameters
    keywords = (f"{k}={value}" for k, value in settings.items() if value != known[k].default)
    return f"{_include(op, function)}({', '.join([*map(str, inputs), *keywords])})"


def _numbers(op: Operator, name: str, default: tuple[float, ...]) -> Any:
    def parse(text: str) -> tuple[float, ...]:
        return tuple(tidy(float(word)) for word in text.strip("([])").split(",") if word.strip())

    return op._read(name, default, parse)


def _is_centred(op: Operator, name: str, default: str = "corner") -> bool:
    return bool(op.choice(name, ("corner", "center"), default) == "center")


@rule("_contrib_box_nms", "_contrib_box_non_maximum_suppression")
def box_nms(op: Operator) -> Result:
    if _is_centred(op, "in_format") != _is_centred(op, "out_format"):
        raise op.refusal("in_format", "out_format")
    if op.integer("topk", -1) == 0:  # MXNet then neither sorts nor drops.
        raise op.refusal("topk")
    return _call(
        op,
        detection.box_nms,
        op.x,
        overlap=op.number("overlap_thresh", 0.5),
        least_score=op.number("valid_thresh", 0.0),
        top_k=op.integer("topk", -1),
        box_start=op.integer("coord_start", 2),
        score_index=op.integer("score_index", 1),
        id_index=op.integer("id_index", -1),
        background=op.integer("background_id", -1),
        across_classes=op.flag("force_suppress"),
        centred=_is_centred(op, "in_format"),
    )


@rule("_contrib_box_iou")
def box_iou(op: Operator) -> Result:
    (a, b), is_centred = op.inputs, _is_centred(op, "format")
    boxes = (_call(op, detection.to_corners, each) if is_centred else each for each in (a, b))
    rank = a.rank and b.rank and a.rank + b.rank - 2
    return op.result(_call(op, detection.box_iou, *boxes), rank)


@rule("_contrib_box_decode")
def box_decode(op: Operator) -> Result:
    call = _call(
        op,
        detection.box_decode,
        *op.inputs,
        scales=tuple(op.number(f"std{n}", 1.0) for n in range(4)),
        clip=op.number("clip", -1.0),
        corner_anchors=not _is_centred(op, "format", "center"),
    )
    return op.result(call, 3)


@rule("_contrib_box_encode")
def box_encode(op: Operator) -> Result:
    return op.results(_call(op, detection.box_encode, *op.inputs), 2, 3)


@rule("_contrib_bipartite_matching")
def bipartite_matching(op: Operator) -> Result:
    if op.integer("topk", -1) > 0:
        raise op.refusal("topk")
    settings = {"threshold": op.number("threshold"), "ascending": op.flag("is_ascend")}
    call = _call(op, detection.bipartite_matching, op.x, **settings)
    return op.results(call, 2, op.x.rank and op.x.rank - 1)


@rule("_contrib_MultiBoxPrior")
def multibox_prior(op: Operator) -> Result:
    steps = _numbers(op, "steps", (-1, -1))
    call = _call(
        op,
        detection.multibox_prior,
        op.x,
        sizes=_numbers(op, "sizes", (1,)),
        ratios=_numbers(op, "ratios", (1,)),
        steps=steps if min(steps) > 0 else None,
        offsets=_numbers(op, "offsets", (0.5, 0.5)),
    )
    return op.result(call + ".clamp(0, 1)" * op.flag("clip"), 3)


@rule("_contrib_MultiBoxDetection")
def multibox_detection(op: Operator) -> Result:
    op.ignore("background_id")  # MXNet takes class 0, whatever this says.
    call = _call(
        op,
        detection.multibox_detection,
        *op.inputs,
        least_score=op.number("threshold", 0.01),
        overlap=op.number("nms_threshold", 0.5),
        top_k=op.integer("nms_topk", -1),
        across_classes=op.flag("force_suppress"),
        clip=op.flag("clip", True),
        variances=_numbers(op, "variances", _VARIANCES),
    )
    return op.result(call, 3)


@rule("_contrib_MultiBoxTarget")
def multibox_target(op: Operator) -> Result:
    if op.integer("minimum_negative_samples", 0):  # MXNet heeds it on a GPU, and not on a CPU.
        raise op.refusal("minimum_negative_samples")
    call = _call(
        op,
        detection.multibox_target,
        *op.inputs,
        overlap=op.number("overlap_threshold", 0.5),
        ignored=op.number("ignore_label", -1.0),
        negative_ratio=op.number("negative_mining_ratio", -1.0),
        negative_overlap=op.number("negative_mining_thresh", 0.5),
        variances=_numbers(op, "variances", _VARIANCES),
    )
    return op.results(call, 3, 2)


@rule("_contrib_Proposal", "_contrib_MultiProposal")
def proposal(op: Operator) -> Result:
    op.flag("output_score")  # It only lets a graph use the second result.
    call = _call(
        op,
        detection.proposals,
        *op.inputs,
        stride=op.integer("feature_stride", 16),
        scales=_numbers(op, "scales", (4, 8, 16, 32)),
        ratios=_numbers(op, "ratios", (0.5, 1, 2)),
        least_size=op.integer("rpn_min_size", 16),
        top_k=op.integer("rpn_pre_nms_top_n", 6000),
        overlap=op.number("threshold", 0.7),
        count=op.integer("rpn_post_nms_top_n", 300),
        corner_deltas=op.flag("iou_loss"),
    )
    return op.results(call, 2, 2)


@rule("ROIPooling")
def roi_pooling(op: Operator) -> Result:
    size, scale = op.integers("pooled_size"), op.number("spatial_scale")
    return op.result(_call(op, regions.roi_pool, *op.inputs, size, scale=scale), 4)


@rule("_contrib_ROIAlign")
def roi_align(op: Operator) -> Result:
    call = _call(
        op,
        regions.roi_align,
        *op.inputs,
        op.integers("pooled_size"),
        scale=op.number("spatial_scale"),
        samples=op.integer("sample_ratio", -1),
        aligned=op.flag("aligned"),
        position_sensitive=op.flag("position_sensitive"),
    )
    return op.result(call, 4)


@rule("_contrib_PSROIPooling")
def ps_roi_pooling(op: Operator) -> Result:
    size, channels = op.integer("pooled_size"), op.integer("output_dim")
    groups, scale = op.integer("group_size", 0) or size, op.number("spatial_scale")
    x = f"{op.x}[:, :{channels * groups**2}]"
    call = _call(op, regions.ps_roi_pool, x, op.inputs[1], size, scale=scale, groups=groups)
    return op.result(call, 4)
