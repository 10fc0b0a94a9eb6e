"""Calls of MXNet's operators on the inputs a, b and c, each with those inputs' shapes."""

import itertools

import pytest

IMAGE, CUBE, ROWS = (2, 4, 7, 6), (2, 3, 4), (3, 4)


def cases(shapes, *expressions):
    return [pytest.param(each, shapes, id=each) for each in expressions]


def call(name, **options):
    """Yield the call with each combination of the options."""
    for values in itertools.product(*options.values()):
        keywords = (f"{key}={value!r}" for key, value in zip(options, values, strict=True))
        yield f"{name}, {', '.join(keywords)})"


BOTH = (False, True)
UNARY = (
    "abs ceil cos cosh erf exp expm1 floor sign sin sinh square tan trunc fix round arctan arcsinh"
)
POSITIVE = "log log10 log1p log2 reciprocal rsqrt sqrt arccosh"
PAIRED = "add sub mul div maximum minimum equal not_equal greater greater_equal lesser lesser_equal"
INDICES = "round(b * 2)"

CASES = [
    *cases(
        [ROWS],
        *(f"{name}(a * 2)" for name in f"{UNARY} negative relu sigmoid tanh softsign".split()),
    ),
    *cases([ROWS], *(f"{name}(a * a + 1.5)" for name in POSITIVE.split())),
    *cases([ROWS], *(f"{name}(tanh(a) / 2)" for name in ("arcsin", "arccos", "arctanh"))),
    *cases(
        [ROWS],
        "round(round(a * 4) / 2)",
        "logical_not(relu(a))",
        "a * BlockGrad(a)",
        "identity(a) * 1",
    ),
    *cases(
        [ROWS], "a + 2", "a - -0.5", "2 - a", "3 / a", "a / 3", "a ** 2", "power(2, a)", "a % 0.7"
    ),
    *cases([ROWS], "a > 0.5", "a <= 0", "round(a) == 1", "round(a) != 1", "a >= 0", "a < 0"),
    *cases(
        [ROWS], "maximum(a, 0.3)", "minimum(a, 0.3)", "clip(a, -0.5, 1)", "clip(a, 0, float('inf'))"
    ),
    *cases(
        [ROWS, ROWS],
        "a + b",
        "a - (b - a)",
        "a * b",
        "a / (a * b)",
        "maximum(a, b)",
        "add_n(a, b, a)",
    ),
    *cases([CUBE, (3, 1)], *(f"broadcast_{name}(a, b)" for name in PAIRED.split())),
    *cases([CUBE, (3, 1)], "broadcast_power(abs(a), b)", "broadcast_mod(a, b)"),
    *cases(
        [CUBE, (3, 1)], *(f"broadcast_logical_{n}(relu(a), relu(b))" for n in ("and", "or", "xor"))
    ),
    *cases([ROWS, ROWS, ROWS], "where(relu(a), b, c)"),
    *cases([(3,), ROWS, ROWS], "where(relu(a), b, c)"),
    *cases(
        [CUBE], *call("Activation(a", act_type=["relu", "sigmoid", "tanh", "softrelu", "softsign"])
    ),
    *cases([CUBE], *call("LeakyReLU(a", act_type=["leaky", "elu", "gelu", "prelu"], slope=[0.1])),
    *cases([CUBE], "LeakyReLU(a)", "hard_sigmoid(a * 3)", "hard_sigmoid(a, alpha=0.5, beta=0.25)"),
    *cases([CUBE], *call("softmax(a", axis=[-1, 1], temperature=[None, 2.0])),
    *cases([CUBE], "log_softmax(a, axis=0)", "softmin(a)"),
    *cases(
        [IMAGE],
        *call(
            "Convolution(a, num_filter=6",
            kernel=[(3, 2)],
            stride=[(1, 1), (2, 1)],
            pad=[(1, 2)],
            dilate=[(1, 1), (2, 1)],
            num_group=[1, 2],
        ),
    ),
    *cases(
        [IMAGE],
        *call(
            "Deconvolution(a, num_filter=6",
            kernel=[(3, 4)],
            stride=[(2, 2)],
            pad=[(1, 0)],
            adj=[(0, 0), (1, 0)],
            num_group=[1, 2],
            no_bias=BOTH,
        ),
    ),
    *cases([IMAGE], "Deconvolution(a, num_filter=2, kernel=(2, 2), dilate=(2, 2))"),
    *cases(
        [(2, 3, 8)],
        *(
            f"{n}(a, kernel=(3,), num_filter=2, no_bias=True)"
            for n in ("Convolution", "Deconvolution")
        ),
    ),
    *cases([(1, 2, 4, 5, 4)], "Convolution(a, kernel=(1, 3, 3), num_filter=2)"),
    *cases([IMAGE, (2, 4, 3, 3)], "Convolution(a, b * 2, kernel=(3, 3), num_filter=2, pad=(1, 1))"),
    *cases([IMAGE, (4, 2, 3, 3)], "Deconvolution(a, b * 2, kernel=(3, 3), num_filter=2)"),
    *cases([CUBE], *call("FullyConnected(a, num_hidden=5", flatten=BOTH, no_bias=BOTH)),
    *cases([(3,)], "FullyConnected(a, num_hidden=2)", "Flatten(a)"),
    *cases([CUBE, (5, 12)], "FullyConnected(a, tanh(b), num_hidden=5)"),
    *cases([ROWS], "Embedding(round(a * 3), input_dim=4, output_dim=2, dtype='float64')"),
    *cases([(2, 3, 3)] * 2, *call("batch_dot(a, b", transpose_a=BOTH, transpose_b=BOTH)),
    *cases([(2, 3, 3)] * 2, "linalg_gemm2(a, b, transpose_b=True, alpha=0.5)"),
    *cases([(3, 3)] * 2, *call("dot(a, b", transpose_a=BOTH, transpose_b=BOTH)),
    *cases([(2, 3, 2)] * 2, *call("dot(a, b", transpose_a=BOTH, transpose_b=BOTH)),
    *cases([(3,)] * 2, "dot(a, b)"),
    *cases([IMAGE], "GroupNorm(a, num_groups=2)", "LayerNorm(a)", "LayerNorm(a, axis=1, eps=0.1)"),
    *cases([IMAGE], *call("L2Normalization(a", mode=["instance", "channel", "spatial"], eps=[0.1])),
    *cases([(1, 2, 2, 4, 4)], "Pooling(a, kernel=(3, 3, 3), pad=(1, 1, 1), pool_type='avg')"),
    *cases([IMAGE], "Pooling(a, kernel=(3, 3), pad=(1, 0, 2, 2))"),
    *cases([IMAGE], *call("Pooling(a, global_pool=True", pool_type=["max", "avg", "sum"])),
    *cases(
        [IMAGE], *call("Pooling(a, pool_type='lp', p_value=2", kernel=[(2, 3)], global_pool=BOTH)
    ),
    *cases(
        [(2, 2, 9)],
        *call(
            "Pooling(a, kernel=(3,), stride=(4,)",
            pool_type=["max", "avg"],
            pooling_convention=["valid", "full"],
        ),
    ),
    *cases(
        [(1, 2, 4, 5, 5)],
        *call(
            "Pooling(a, kernel=(1, 3, 3), pad=(0, 1, 1), stride=(2, 2, 2)", pool_type=["max", "avg"]
        ),
    ),
    *cases([IMAGE], *call("contrib.AdaptiveAvgPooling2D(a", output_size=[(), 2, (3, 5)])),
    *cases([IMAGE], *call("contrib.BilinearResize2D(a, height=9, width=4", align_corners=BOTH)),
    *cases(
        [IMAGE],
        *call(
            "contrib.BilinearResize2D(a, scale_width=2.0",
            scale_height=[0.5, 1.3],
            mode=["size", "odd_scale"],
        ),
    ),
    *cases(
        [IMAGE],
        *call(
            "contrib.BilinearResize2D(a",
            mode=["to_even_down", "to_even_up", "to_odd_down", "to_odd_up"],
        ),
    ),
    *cases([IMAGE, (2, 4, 3, 9)], "contrib.BilinearResize2D(a, b, mode='like')"),
    *cases([IMAGE], "UpSampling(a, scale=3, sample_type='nearest')"),
    *cases(
        [IMAGE],
        *call(
            "UpSampling(a, var('w'), sample_type='bilinear', num_filter=4, num_args=2", scale=[2, 3]
        ),
    ),
    *cases(
        [(1, 2, 4, 4), (1, 2, 2, 2)],
        *call(
            "UpSampling(a, b, scale=2, sample_type='nearest'", multi_input_mode=["concat", "sum"]
        ),
    ),
    *cases(
        [IMAGE],
        *call(
            "Pad(a, pad_width=(0, 0, 0, 0, 1, 2, 3, 0), constant_value=1.5",
            mode=["constant", "edge", "reflect"],
        ),
    ),
    *cases([(1, 8, 4, 6)], "depth_to_space(a, 2)", "space_to_depth(a, 2)"),
    *cases(
        [(2, 3, 4, 5)],
        *call(
            "Reshape(a",
            shape=[
                (0, -1),
                (4, 0, 10),
                (-1, 0, 0),
                (-2,),
                (2, -2),
                (-2, 1),
                (-3, -2),
                (0, -3, 5),
                (-3, -3),
                (0, 0, -4, 2, -1, 0),
                (-4, -1, 2, -2),
            ],
        ),
    ),
    *cases(
        [(2, 3, 4, 5)],
        *call("Reshape(a, reverse=True", shape=[(-1, 0), (-1, 0, 2), (-2, -3), (0, -3, 0)]),
    ),
    *cases(
        [CUBE, (6, 4)],
        "reshape_like(a, b)",
        "reshape_like(a, b, lhs_begin=0, lhs_end=2, rhs_begin=0, rhs_end=1)",
    ),
    *cases([CUBE, (5, 2, 2)], "reshape_like(a, b, lhs_begin=-1, rhs_begin=1)"),
    *cases(
        [CUBE],
        "Flatten(a)",
        "transpose(a)",
        "transpose(a, (1, 2, 0))",
        "swapaxes(a, 0, 2)",
        "expand_dims(a, -1)",
    ),
    *cases([(2, 1, 3, 1)], "squeeze(a)", "squeeze(a, axis=1)", "squeeze(a, axis=(1, 3))"),
    *cases([(2, 1, 3, 1)], "broadcast_to(a, (0, 4, 0, 2))", "broadcast_axis(a, (1, 3), (2, 5))"),
    *cases([(1, 1)], "squeeze(a)"),
    *cases(
        [(2, 1, 1), CUBE],
        "broadcast_like(a, b)",
        "broadcast_like(a, b, lhs_axes=(1,), rhs_axes=(2,))",
    ),
    *cases(
        [CUBE, CUBE],
        "concat(a, b, a)",
        "concat(a, b, dim=-1)",
        "stack(a, b)",
        "stack(a, b, axis=2)",
    ),
    *cases(
        [CUBE],
        "split(a, 2, axis=2)",
        "split(a, 3, squeeze_axis=True)",
        "split(a, 2, axis=0)[1]",
        "split(a, 1)",
    ),
    *cases(
        [CUBE],
        "tile(a, (2,))",
        "tile(a, (2, 1, 1, 3))",
        "repeat(a, 2)",
        "repeat(a, 2, axis=-1)",
        "reverse(a, (0, 2))",
    ),
    *cases(
        [CUBE],
        "slice(a, (1, None), (2, -1))",
        "slice(a, (None, 2, 3), (None, 0, None), (1, -1, -2))",
    ),
    *cases([CUBE], *call("slice_axis(a", axis=[1, -1, -2], begin=[1, -2], end=[None, 3])),
    *cases([CUBE, (1, 2, 3)], *call("slice_like(a, b", axes=[(), (0, 2), (-1,)])),
    *cases([CUBE, (2, 2)], *call(f"take(a, {INDICES}", axis=[0, -1], mode=["clip", "wrap"])),
    *cases(
        [CUBE, (2, 4)], *call(f"pick(a, {INDICES}, axis=1", keepdims=BOTH, mode=["clip", "wrap"])
    ),
    *cases([CUBE, (2, 5)], "gather_nd(a, b > 0)"),
    *cases(
        [CUBE],
        *(
            each
            for n in ("sum", "mean", "max", "min")
            for each in call(f"{n}(a", axis=[(), 1, (0, -1), (0, 1, 2)], keepdims=BOTH)
        ),
    ),
    *cases(
        [CUBE], "sum(a, axis=0, exclude=True)", "mean(a, axis=(0, -1), exclude=True, keepdims=True)"
    ),
    *cases(
        [CUBE],
        "norm(a)",
        "norm(a, ord=1, axis=1, keepdims=True)",
        "argmax(a, 1)",
        "argmin(a, -1, True)",
    ),
    *cases(
        [CUBE],
        *call("topk(a, k=2, ret_typ='value'", axis=[-1, 1], is_ascend=BOTH),
        *call("sort(a", axis=[1], is_ascend=BOTH),
    ),
    *cases([CUBE], "SequenceReverse(a)", "SequenceMask(a) * 1"),
    *cases(
        [CUBE],
        "a + ones_like(a) + zeros_like(a)",
        "a * ones((2, 3, 4), 'float64') + full((2, 3, 4), 2, 'float64')",
    ),
]


STEPS = (4, 3, 2)  # Steps, samples and features.
LENGTHS = "BlockGrad(clip(round(abs(b) * 3), 1, 4))"
SQUARES = (2, 3, 3)
POSITIVE_DEFINITE = "broadcast_add(linalg_syrk(a), eye(3, dtype='float64'))"
OPEN = "zeros((0, 4), 'float64')"

CASES += [
    *cases(
        [ROWS],
        *(f"{name}(a * 2)" for name in "gammaln degrees radians cbrt rcbrt rint".split()),
        "rint(round(a * 4) / 2)",
        "gamma(abs(a) + 0.1)",
        "erfinv(tanh(a) / 2)",
        "smooth_l1(a)",
        "smooth_l1(a, scalar=2)",
        "contrib.gradientmultiplier(a, scalar=-0.5)",
        "contrib.div_sqrt_dim(a)",
        *call("a * eye(3, 4, dtype='float64'", k=[0, 1, -2]),
        "dot(a, eye(4, dtype='float64'))",
        "a * contrib.arange_like(a, start=2, step=0.5, repeat=3)",
        "broadcast_mul(a, contrib.arange_like(a, axis=-1))",
    ),
    *cases([ROWS, ROWS], "hypot(a, b)"),
    *cases(
        [CUBE],
        *call("prod(a", axis=[(), 1, (0, -1)], keepdims=BOTH),
        "nansum(a + BlockGrad(log(a > 0) * 0), axis=1)",
        "mean(a, axis=-2, exclude=True)",
        "split_v2(a, 2, axis=2)",
        "split_v2(a, (1, 3), axis=-1)",
        "split_v2(a, 3, axis=1, squeeze_axis=True)",
        *call("Reshape(a", target_shape=[(0, 12), (3, 0, 2)], keep_highest=BOTH),
        "Reshape(a, shape=(0, -1), target_shape=(0, 0))",
    ),
    *cases([(3,)], "mean(a, axis=0, exclude=True)"),
    *cases(
        [ROWS],
        f"{OPEN} + a",
        f"concat(FullyConnected({OPEN} + 1, num_hidden=2), a)",
        "a * ones((3, 0), 'float64')",
    ),
    *cases([(2, 4)], "scatter_nd(a, stack(arange(2), 2 - arange(2)), (2, 3, 4))"),
    *cases([ROWS, (3,)], f"softmax_cross_entropy(a * 2, {LENGTHS} - 1)"),
    *cases([ROWS, (3,)], f"softmax_cross_entropy(a * 30, {LENGTHS} - 1)"),
    *cases(
        [STEPS, (3,)],
        f"SequenceMask(a, {LENGTHS}, True)",
        f"SequenceMask(a, {LENGTHS} - 1, True, value=-2.5)",
        f"SequenceMask(swapaxes(sum(a, axis=2), 0, 1), {LENGTHS}, True, axis=1)",
        f"SequenceReverse(a, {LENGTHS}, True)",
        f"SequenceLast(a, {LENGTHS}, True)",
        f"SequenceLast(swapaxes(a, 0, 1), {LENGTHS}, True, axis=1)",
    ),
    *cases(
        [(4, 2, 4), (4, 2)],
        f"softmax(a, cast({LENGTHS} - 1, 'int32'), use_length=True)",
        f"softmax(a, cast(transpose({LENGTHS}), 'int32'), 0, 2.0, use_length=True)",
    ),
    *cases(
        [SQUARES] * 2,
        *call("linalg_trmm(a, b, alpha=2", transpose=BOTH, rightside=BOTH, lower=BOTH),
        *call("linalg_trsm(a + 3, b, alpha=2", transpose=BOTH, rightside=BOTH, lower=BOTH),
        "linalg_gemm(a, b, a, transpose_a=True, alpha=2, beta=0.5)",
    ),
    *cases(
        [SQUARES],
        *call("linalg_syrk(a, alpha=2", transpose=BOTH),
        f"linalg_potrf({POSITIVE_DEFINITE})",
        f"linalg_sumlogdiag({POSITIVE_DEFINITE})",
        *(f"linalg_{name}(a)" for name in ("inverse", "det")),
        *(f"linalg_{name}diag(a, offset={k})" for name in ("extract", "make") for k in (0, -1)),
    ),
]

# MXNet has these in float32 only.
LABELS = "BlockGrad(clip(round(abs(b) * 2), 0, 3))"
FLOAT32_CASES = [
    *cases([(4, 2, 12)], "contrib.interleaved_matmul_selfatt_qk(a, heads=2)"),
    *cases([(4, 3, 12), (6, 4, 4)], "contrib.interleaved_matmul_selfatt_valatt(a, b, heads=2)"),
    *cases([(5, 3, 4), (4, 3, 8)], "contrib.interleaved_matmul_encdec_qk(a, b, heads=2)"),
    *cases([(4, 3, 8), (6, 5, 4)], "contrib.interleaved_matmul_encdec_valatt(a, b, heads=2)"),
    *cases(
        [(7, 5, 4), (5, 3)],
        f"CTCLoss(a, {LABELS})",
        f"CTCLoss(a, {LABELS} - 1, blank_label='last')",
    ),
    *cases(
        [(7, 5, 4), (5, 3), (5,)],
        f"CTCLoss(a, {LABELS}, 6 + (c > 0), use_data_lengths=True)",
        f"CTCLoss(a, maximum({LABELS}, 1), 6 + (c > 0), 1 + (c < 1), True, True)",
    ),
    *cases(
        [(2, 3, 4, 5)],
        "image.normalize(a, mean=(0.5, 1, -1), std=(2, 0.5, 1))",
        "image.normalize(a, mean=0.5, std=2)",
    ),
    *cases(
        [(3, 4, 3)], "image.normalize(a, mean=(0.5, 1, -1), std=1)", "image.crop(a, 1, 0, 2, 3)"
    ),
]
