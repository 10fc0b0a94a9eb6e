"""Resizing, warping, padding and cropping of images."""

from torch import nn

from neutral_train_convert.helpers import images, tensors
from neutral_train_convert.operator import Operator, Result, rule
from neutral_train_convert.program import Value
from neutral_train_convert.rules.common import tidy

_ROUNDINGS = {
    "to_even_down": "{0} // 2 * 2",
    "to_even_up": "({0} + 1) // 2 * 2",
    "to_odd_down": "({0} - 1) // 2 * 2 + 1",
    "to_odd_up": "{0} // 2 * 2 + 1",
}


def _scaled(length: str, scale: float) -> str:
    if scale.is_integer():
        return f"({length}) * {int(scale)}"
    # MXNet multiplies in float32, which decides the rounding unless the scale is exact.
    return f"int(({length}) * {scale if (scale * 256).is_integer() else f'torch.tensor({scale})'})"


def _side(op: Operator, mode: str, name: str, length: str) -> str:
    fixed, scale = op.integer(name, 1), op.number(f"scale_{name}", None)
    if mode in _ROUNDINGS:
        return _ROUNDINGS[mode].format(length)
    if mode == "odd_scale":
        return f"{_scaled(f'{length} // 2 * 2', scale)} + {length} % 2"
    return str(fixed) if scale is None or mode == "like" else _scaled(length, scale)


@rule("_contrib_BilinearResize2D")
def bilinear_resize(op: Operator) -> Result:
    mode = op.choice("mode", ("size", "like", "odd_scale", *_ROUNDINGS), "size")
    sides = [
        _side(op, mode, name, f"{op.x}.shape[{n}]") for n, name in ((2, "height"), (3, "width"))
    ]
    size = f"{op.inputs[1]}.shape[2:]" if mode == "like" else f"({', '.join(sides)})"
    aligns = op.flag("align_corners", True)
    may_be_one_pixel = mode == "like" or any(side == "1" or not side.isdigit() for side in sides)
    if may_be_one_pixel and not aligns:
        return op.result(f"{op.helper(images.resize)}({op.x}, {size})", 4)
    return op.result(f'F.interpolate({op.x}, {size}, mode="bilinear", align_corners={aligns})', 4)


def _affine_grid(op: Operator, matrices: Value) -> str:
    height, width = op.integers("target_shape")
    if min(height, width) < 2:  # MXNet divides by zero.
        raise op.refusal("target_shape")
    size = f"[{matrices}.shape[0], 1, {height}, {width}]"
    return f"F.affine_grid({matrices}.reshape(-1, 2, 3), {size}, align_corners=True)"


@rule("GridGenerator")
def grid_generator(op: Operator) -> Result:
    if op.choice("transform_type", ("affine", "warp")) == "affine":
        return op.result(f"{_affine_grid(op, op.x)}.permute(0, 3, 1, 2)", 4)
    op.ignore("target_shape")
    return op.result(f"{op.helper(images.flow_grid)}({op.x})", 4)


@rule("BilinearSampler")
def bilinear_sampler(op: Operator) -> Result:
    grid = f"{op.inputs[1]}.permute(0, 2, 3, 1)"
    return op.result(f"F.grid_sample({op.x}, {grid}, align_corners=True)", 4)


@rule("SpatialTransformer")
def spatial_transformer(op: Operator) -> Result:
    op.choice("transform_type", ("affine",))
    op.choice("sampler_type", ("bilinear",))
    grid = op.result(_affine_grid(op, op.inputs[1]), 4)
    return op.result(f"F.grid_sample({op.x}, {grid}, align_corners=True)", 4)


@rule("UpSampling")
def upsampling(op: Operator) -> Result:
    scale, channels = op.integer("scale"), op.integer("num_filter", 0)
    joins = op.choice("multi_input_mode", ("concat", "sum"), "concat")
    if op.choice("sample_type", ("nearest", "bilinear")) == "bilinear":  # With a learnt kernel.
        settings = {"stride": scale, "padding": scale // 2, "groups": channels, "bias": False}
        kernel, weights = 2 * scale - scale % 2, {"weight": op.inputs[1]}
        layer = op.layer(
            nn.ConvTranspose2d, channels, channels, kernel, **settings, weights=weights
        )
        return op.result(f"{layer}({op.x})", 4)
    first = op.result(f"F.interpolate({op.x}, scale_factor={scale})", 4)
    parts = [str(first), *(f"F.interpolate({x}, {first}.shape[2:])" for x in op.inputs[1:])]
    if len(parts) == 1:
        return first
    return op.result(
        " + ".join(parts) if joins == "sum" else f"torch.cat([{', '.join(parts)}], 1)", 4
    )


@rule("Pad")
def pad(op: Operator) -> Result:
    modes = {"constant": "constant", "edge": "replicate", "reflect": "reflect"}
    mode, widths = modes[op.choice("mode", modes)], op.integers("pad_width")
    if any(widths[:4]):
        raise op.refusal("pad_width")
    last_first = tuple(w for n in range(len(widths) - 2, 3, -2) for w in widths[n : n + 2])
    value = tidy(op.number("constant_value", 0))
    options = f', mode="{mode}"' if mode != "constant" else f", value={value}" * bool(value)
    return op.result(f"F.pad({op.x}, {last_first}{options})", len(widths) // 2)


@rule("Crop")
def crop(op: Operator) -> Result:
    sizes, starts = op.integers("h_w", (0, 0)), op.integers("offset", (0, 0))
    expression, is_centred = str(op.x), op.flag("center_crop")
    for axis, size, start in zip((2, 3), sizes, starts, strict=True):
        length = f"{op.inputs[1]}.shape[{axis}]" if len(op.inputs) > 1 else size
        first = f"({op.x}.shape[{axis}] - {length}) // 2" if is_centred else start
        expression += f".narrow({axis}, {first}, {length})"
    return op.result(expression, 4)


@rule("depth_to_space", "space_to_depth")
def blocks_and_channels(op: Operator) -> Result:
    function = op.helper(getattr(tensors, op.kind))
    return op.result(f"{function}({op.x}, {op.integer('block_size')})", 4)
