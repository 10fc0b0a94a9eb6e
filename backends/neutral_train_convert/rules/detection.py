"""The operators that turn a detector's outputs into boxes."""

from neutral_train_convert.helpers import detection
from neutral_train_convert.operator import Operator, Result, rule


@rule("_contrib_box_nms")
def box_nms(op: Operator) -> Result:
    for name in ("in_format", "out_format"):
        op.choice(name, ("corner",), None)
    settings = {
        "overlap": op.number("overlap_thresh", 0.5),
        "least_score": op.number("valid_thresh", 0.0),
        "top_k": op.integer("topk", -1),
        "box_start": op.integer("coord_start", 2),
        "score_index": op.integer("score_index", 1),
        "id_index": op.integer("id_index", -1),
        "background": op.integer("background_id", -1),
        "across_classes": op.flag("force_suppress"),
    }
    keywords = ", ".join(f"{name}={value}" for name, value in settings.items())
    return f"{op.helper(detection.box_nms)}({op.x}, {keywords})"


@rule("_contrib_box_decode")
def box_decode(op: Operator) -> Result:
    scales, clip = tuple(op.number(f"std{n}", 1.0) for n in range(4)), op.number("clip", -1.0)
    has_corners = op.choice("format", ("corner", "center"), "center") == "corner"
    arguments = f"{op.x}, {op.inputs[1]}, {scales}, clip={clip}, corner_anchors={has_corners}"
    return op.result(f"{op.helper(detection.box_decode)}({arguments})", 3)
