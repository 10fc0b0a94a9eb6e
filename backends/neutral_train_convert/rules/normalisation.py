"""Normalisation and dropout."""

from torch import nn

from neutral_train_convert.helpers import images, layers
from neutral_train_convert.operator import Operator, Result, rule
from neutral_train_convert.program import Value
from neutral_train_convert.rules.common import stored_shape

_BATCH_NORMS = {2: nn.BatchNorm1d, 3: nn.BatchNorm1d, 4: nn.BatchNorm2d, 5: nn.BatchNorm3d}


def _along(call: str, x: Value, axis: int, usual: int) -> str:
    """Apply `call`, which has {} for its input and works on the axis `usual`, to `axis`."""
    if axis == usual or (x.rank and axis % x.rank == usual % x.rank):
        return call.format(x)
    return f"{call.format(f'{x}.movedim({axis}, {usual})')}.movedim({usual}, {axis})"


def _refuse_statistics(op: Operator) -> None:
    if op.flag("output_mean_var"):
        raise op.refusal("output_mean_var")


@rule("BatchNorm", "BatchNorm_v1", "CuDNNBatchNorm", "_contrib_SyncBatchNorm")
def batch_norm(op: Operator) -> Result:
    _refuse_statistics(op)
    if "Sync" in op.kind:
        op.ignore("key", "ndev")
        op.note("SyncBatchNorm became BatchNorm, whose statistics are each device's own.")
    names = ("weight", "bias", "running_mean", "running_var")
    weights = dict(zip(names, op.inputs[1:], strict=True))
    fixed = {"weight": 1.0} if op.flag("fix_gamma", True) else {}
    weights = {name: value for name, value in weights.items() if name not in fixed}
    # MXNet's momentum is the old value's share, and PyTorch's the new one's.
    eps, momentum = op.number("eps", 1e-3), round(1 - op.number("momentum", 0.9), 12)
    is_frozen, axis = op.flag("use_global_stats"), op.integer("axis", 1)
    kind: type = _BATCH_NORMS.get(op.x.rank or 0, layers.BatchNorm)
    if is_frozen:
        kind = layers.FrozenBatchNorm2d if op.x.rank == 4 else layers.FrozenBatchNorm
    channels = stored_shape(weights["running_mean"])[0]
    layer = op.layer(kind, channels, eps=eps, momentum=momentum, weights=weights, fixed=fixed)
    return _along(f"{layer}({{}})", op.x, axis, 1)


def _scale_and_shift(op: Operator) -> dict[str, Value]:
    return dict(zip(("weight", "bias"), op.inputs[1:], strict=True))


@rule("LayerNorm")
def layer_norm(op: Operator) -> Result:
    _refuse_statistics(op)
    weights, eps = _scale_and_shift(op), op.number("eps", 1e-5)
    layer = op.layer(nn.LayerNorm, stored_shape(op.inputs[1])[0], eps=eps, weights=weights)
    return _along(f"{layer}({{}})", op.x, op.integer("axis", -1), -1)


@rule("InstanceNorm")
def instance_norm(op: Operator) -> Result:
    weights, eps = _scale_and_shift(op), op.number("eps", 1e-3)
    channels = stored_shape(op.inputs[1])[0]
    layer = op.layer(images.InstanceNorm, channels, eps=eps, affine=True, weights=weights)
    return f"{layer}({op.x})"


@rule("GroupNorm")
def group_norm(op: Operator) -> Result:
    _refuse_statistics(op)
    groups, eps = op.integer("num_groups", 1), op.number("eps", 1e-5)
    return f"{op.layer(layers.GroupNorm, groups, eps=eps, weights=_scale_and_shift(op))}({op.x})"


@rule("L2Normalization")
def l2_normalisation(op: Operator) -> Result:
    x, mode = op.x, op.choice("mode", ("instance", "channel", "spatial"), "instance")
    first = 2 if mode == "spatial" else 1
    axes = tuple(range(first, x.rank)) if x.rank else f"list(range({first}, {x}.ndim))"
    total = f"{x}.square().sum({1 if mode == 'channel' else axes}, keepdim=True)"
    return f"{x} / ({total} + {op.number('eps', 1e-10)}).sqrt()"


@rule("LRN")
def local_response_norm(op: Operator) -> Result:
    if (size := op.integer("nsize")) % 2 == 0:
        raise op.refusal("nsize")
    alpha, beta, k = op.number("alpha", 1e-4), op.number("beta", 0.75), op.number("knorm", 2.0)
    return f"{op.layer(nn.LocalResponseNorm, size, alpha=alpha, beta=beta, k=k)}({op.x})"


@rule("Dropout")
def dropout(op: Operator) -> Result:
    p, axes = op.number("p", 0.5), op.integers("axes", ())
    is_always = op.choice("mode", ("training", "always"), "training") == "always"
    if axes or is_always:
        return f"{op.layer(layers.Dropout, p, shared_axes=axes, always=is_always)}({op.x})"
    return f"{op.layer(nn.Dropout, p)}({op.x})"
