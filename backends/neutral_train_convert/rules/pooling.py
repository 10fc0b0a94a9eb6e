"""Pooling."""

from torch import nn

from neutral_train_convert.helpers import layers
from neutral_train_convert.operator import Operator, Result, rule
from neutral_train_convert.rules.common import short, window


def _global(op: Operator, kind: str, power: int) -> Result:
    op.ignore("kernel", "stride", "pad", "pooling_convention", "count_include_pad")
    op.choice("layout", ("NCW", "NCHW", "NCDHW"), None)
    x = op.x
    if kind in ("max", "avg") and x.rank in (3, 4, 5):
        layer = op.layer(getattr(nn, f"Adaptive{kind.title()}Pool{x.rank - 2}d"), 1)
        return f"{layer}({x})"
    over_all = f"(list(range(2, {x}.ndim)), keepdim=True)"
    if kind == "lp":
        return f"{x}.pow({power}).sum{over_all}.pow(1 / {power})"
    return f"{x}.{ {'max': 'amax', 'avg': 'mean', 'sum': 'sum'}[kind] }{over_all}"


@rule("Pooling")
def pooling(op: Operator) -> Result:
    kind = op.choice("pool_type", ("max", "avg", "sum", "lp"), "max")
    power = op.integer("p_value", 2)
    if op.flag("global_pool"):
        return _global(op, kind, power)
    kernel, stride, pad = window(op)
    is_full = op.choice("pooling_convention", ("valid", "full"), "valid") == "full"
    counts_padding, rank = op.flag("count_include_pad", True), len(kernel) + 2
    # PyTorch pads by half a kernel at most, and drops a last window that starts in the padding.
    is_alike = all(
        2 * p <= k and (not is_full or p + s <= k)
        for k, s, p in zip(kernel, stride, pad, strict=True)
    )
    # Its 3-D average also refuses a clip shorter than the kernel, however it is padded.
    is_alike &= not (kind == "avg" and rank == 5 and pad[0])
    if is_alike and kind in ("max", "avg"):
        options = {"stride": short(stride), "padding": short(pad), "ceil_mode": is_full}
        options |= {"count_include_pad": counts_padding} if kind == "avg" else {}
        layer = op.layer(getattr(nn, f"{kind.title()}Pool{len(kernel)}d"), short(kernel), **options)
        return op.result(f"{layer}({op.x})", rank)
    x = f"{op.x}.pow({power})" if kind == "lp" else op.x
    kind, root = ("sum", f".pow(1 / {power})") if kind == "lp" else (kind, "")
    layer = op.layer(
        layers.Pool, kind, kernel, stride, pad, ceil_mode=is_full, count_include_pad=counts_padding
    )
    return op.result(f"{layer}({x}){root}", rank)


@rule("Pooling_v1")
def first_pooling(op: Operator) -> Result:
    """It pads with zeros even for a maximum, and always divides by the whole window."""
    kind = op.choice("pool_type", ("max", "avg", "sum"), "max")
    if op.flag("global_pool"):
        return _global(op, kind, 1)
    kernel, stride, (rows, columns) = window(op)
    is_full = op.choice("pooling_convention", ("valid", "full"), "valid") == "full"
    x = f"F.pad({op.x}, {(columns, columns, rows, rows)})" if rows or columns else op.x
    reduction = "max" if kind == "max" else "sum"
    layer = op.layer(layers.Pool, reduction, kernel, stride, (0, 0), ceil_mode=is_full)
    return op.result(f"{layer}({x})" + f" / {kernel[0] * kernel[1]}" * (kind == "avg"), 4)


@rule("_contrib_AdaptiveAvgPooling2D")
def adaptive_pooling(op: Operator) -> Result:
    layer = op.layer(nn.AdaptiveAvgPool2d, short(op.integers("output_size", (1,))))
    return op.result(f"{layer}({op.x})", 4)
