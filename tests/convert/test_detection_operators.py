"""Detectors' and images' operators against MXNet's own. Not through the built-in check."""

import numpy as np
import pytest

from neutral_train.errors import ConversionError
from neutral_train_torch import from_mxnet
from support.operator_cases import BOTH, call

pytestmark = pytest.mark.needs("torch", "mxnet")

RANDOM = np.random.RandomState(0)


def normal(*shape):
    return RANDOM.randn(*shape)


def boxes(*shape, side=1.0):
    starts = RANDOM.uniform(-0.1, 0.7, (*shape, 2))
    return side * np.concatenate([starts, starts + RANDOM.uniform(0.05, 0.6, (*shape, 2))], -1)


def joined(*parts):
    return np.concatenate(parts, -1)


def converted(mx, expression, inputs, dtype):
    """`expression` is written in the operators of mx.sym, of the inputs data0 and so on."""
    import torch

    names = [f"data{n}" for n in range(len(inputs))]
    symbol = eval(
        expression, vars(mx.sym) | dict(zip("abcdef", map(mx.sym.var, names), strict=False))
    )
    arrays = {name: mx.nd.array(x, dtype=dtype) for name, x in zip(names, inputs, strict=True)}
    shapes = symbol.infer_shape(**{name: x.shape for name, x in arrays.items()})[0]
    weights = {
        name: mx.nd.array(np.cos(np.arange(*shape) + len(name)), dtype=dtype)
        for name, shape in zip(symbol.list_arguments(), shapes, strict=True)
        if name not in names
    }
    symbol.save("m-symbol.json")
    mx.nd.save("m.params", weights or {"unused": mx.nd.ones(1)})
    model = from_mxnet("m-symbol.json", "m.params", verify=False)
    return symbol, arrays | weights, model.to(getattr(torch, dtype)).eval()


def listed(outputs):
    return list(outputs) if isinstance(outputs, (list, tuple)) else [outputs]


def check(mx, expression, inputs, dtype="float32"):
    import torch

    symbol, arrays, model = converted(mx, expression, inputs, dtype)
    for array in arrays.values():
        array.attach_grad()
    with mx.autograd.record():
        theirs = listed(mx.nd.CachedOp(symbol)(*map(arrays.get, symbol.list_inputs())))
    leaves = [torch.tensor(x.astype(dtype), requires_grad=True) for x in inputs]
    ours = listed(model(*leaves))
    close = dict.fromkeys(["rtol", "atol"], 3e-5 if dtype == "float32" else 2e-6)
    for own, other in zip(ours, theirs, strict=True):
        assert (own.shape, own.dtype) == (other.shape, leaves[0].dtype)
        np.testing.assert_allclose(own.detach(), other.asnumpy(), equal_nan=False, **close)
    weights = [np.sin(np.arange(y.size)).reshape(y.shape).astype(dtype) for y in theirs]
    mx.autograd.backward(theirs, [mx.nd.array(w, dtype=dtype) for w in weights])
    total = sum((y * torch.tensor(w)).sum() for y, w in zip(ours, weights, strict=True))
    if total.requires_grad:
        total.backward()
    for n, leaf in enumerate(leaves):
        own = np.zeros(leaf.shape) if leaf.grad is None else leaf.grad
        np.testing.assert_allclose(own, arrays[f"data{n}"].grad.asnumpy(), **close)


def each(inputs, *expressions):
    return [pytest.param(expression, inputs, id=expression) for expression in expressions]


IMAGE = normal(2, 12, 9, 11)
ROIS = joined(RANDOM.randint(0, 2, (12, 1)), boxes(12, side=24))
# One pixel, far outside, larger than the image, and on the halves that rounding decides.
ROIS[:4, 1:] = [[4, 4, 4.2, 4.2], [50, 60, 70, 80], [-20, -30, 70, 60], [1, 5, 12.5, 13]]
BACKWARDS = np.concatenate([ROIS, [[1, 9, 9, 3, 2]]])
# More than one step of suppression, with equal scores, and an image with nothing to keep.
ROWS = joined(RANDOM.randint(-1, 3, (3, 150, 1)), normal(3, 150, 1).round(1), boxes(3, 150))
ROWS[1, :, 1] = -2
ANCHORS = boxes(1, 90)
LABELS = joined(RANDOM.randint(0, 3, (3, 5, 1)), boxes(3, 5), normal(3, 5, 1))
LABELS[0, 1, 1:] = LABELS[0, 0, 1:]  # Two objects want one anchor.
LABELS[1, 2:] = LABELS[2] = -1
SSD = [RANDOM.dirichlet(np.ones(4), (2, 90)).transpose(0, 2, 1), normal(2, 360), ANCHORS]
RPN = [RANDOM.rand(2, 12, 5, 6), normal(2, 24, 5, 6) / 2, np.array([[40, 48, 1], [30, 35, 1.5]])]
PROPOSAL = "Proposal(a, b, c, feature_stride=8, scales=(1, 2.5), rpn_min_size=6, output_score=True"
MATCHED = [RANDOM.randint(-1, 2, (2, 9)), RANDOM.randint(0, 3, (2, 9)), boxes(2, 9), boxes(2, 3)]
AFFINE = np.array([1, 0, 0, 0, 1, 0]) + normal(2, 6) / 3
WINDOW = "kernel=(3, 2), stride=(2, 3)"

CASES = [
    *each(
        [ROWS],
        *call("contrib.box_nms(a, id_index=0", topk=[-1, 20], force_suppress=BOTH),
        "contrib.box_nms(a, 0.1, -0.5)",
        "contrib.box_nms(a, id_index=0, background_id=1, in_format='center', out_format='center')",
    ),
    *each([boxes(2, 3), boxes(5)], *call("contrib.box_iou(a, b", format=["corner", "center"])),
    *each([*MATCHED, normal(4), 1 + RANDOM.rand(4)], "contrib.box_encode(a, b, c, d, e, f)"),
    *each(
        [normal(2, 7, 5).round(1)],
        *call("contrib.bipartite_matching(a, threshold=0.25", is_ascend=BOTH),
    ),
    *each(
        [IMAGE],
        "contrib.MultiBoxPrior(a)",
        "contrib.MultiBoxPrior(a, sizes=(0.2, 0.5), ratios=(2, 1, 0.4), clip=True)",
        "contrib.MultiBoxPrior(a, sizes=[0.3], steps=(0.1, 0.2), offsets=(0.2, 0.7))",
    ),
    *each(
        SSD,
        *call("contrib.MultiBoxDetection(a, b, c", nms_topk=[-1, 20], threshold=[0.01, 0.5]),
        "contrib.MultiBoxDetection(a, b, c, force_suppress=True, nms_threshold=0.2, clip=False)",
        "contrib.MultiBoxDetection(a, b, c, nms_threshold=0, threshold=.4, variances=(1, 2, 1, 0))",
    ),
    *each(
        [ANCHORS, LABELS, normal(3, 4, 90)],
        *call(
            "contrib.MultiBoxTarget(a, b, c",
            negative_mining_ratio=[-1, 2.5],
            overlap_threshold=[0, 0.4],
        ),
        "contrib.MultiBoxTarget(a, b, c, 0.5, -3, 3, 0.2, variances=(1, 2, 0.3, 0.1))",
    ),
    *each(
        [IMAGE.round(), BACKWARDS], "ROIPooling(a, b, (3, 2), 0.5)", "ROIPooling(a, b, (7, 7), 1)"
    ),
    *each(
        [IMAGE, ROIS],
        *call("contrib.ROIAlign(a, b, (3, 2), 0.5", sample_ratio=[-1, 2], aligned=BOTH),
    ),
    *each(
        [IMAGE, BACKWARDS],
        "contrib.ROIAlign(a, b, (3, 2), 0.25, position_sensitive=True)",
        "contrib.PSROIPooling(a, b, spatial_scale=0.5, output_dim=3, pooled_size=2)",
        "contrib.PSROIPooling(a, b, spatial_scale=0.25, output_dim=2, pooled_size=5, group_size=2)",
    ),
    *each([IMAGE, normal(2, 2, 4, 5)], "BilinearSampler(a, b)"),
    *each([AFFINE], "GridGenerator(a, 'affine', (4, 5))"),
    *each([normal(2, 2, 4, 5)], "GridGenerator(a, 'warp')"),
    *each([IMAGE, AFFINE], "SpatialTransformer(a, b, (4, 5), 'affine', 'bilinear')"),
    *each(
        [IMAGE],
        *call(
            f"Pooling_v1(a, {WINDOW}, pad=(1, 0)",
            pool_type=["max", "avg", "sum"],
            pooling_convention=["valid", "full"],
        ),
        "Pooling_v1(a, kernel=(2, 2), global_pool=True, pool_type='avg')",
        "contrib.BilinearResize2D(a, height=1, width=4, align_corners=False)",
        "contrib.BilinearResize2D(a, scale_height=0.5, scale_width=0.125, align_corners=False)",
    ),
    *each([normal(1, 3, 1, 1)], "InstanceNorm(a)", "GroupNorm(a, num_groups=3)"),
    *each(
        RPN,
        *call(f"contrib.Multi{PROPOSAL}", rpn_pre_nms_top_n=[-1, 30], rpn_post_nms_top_n=[9, 200]),
        f"contrib.Multi{PROPOSAL}, iou_loss=True, threshold=0.4)",
    ),
    *each([x[:1] for x in RPN], f"contrib.{PROPOSAL})", f"contrib.{PROPOSAL})[0]"),
]


@pytest.mark.parametrize(("expression", "inputs"), CASES)
def test_forward_and_backward(mx, expression, inputs):
    check(mx, expression, inputs)


@pytest.mark.parametrize("options", [*call("", count_include_pad=BOTH, pad=[(0, 0), (1, 1)])])
def test_an_average_of_a_window_that_lies_outside_is_zero(mx, options):
    window = "kernel=(2, 2), stride=(4, 4), pooling_convention='full'"
    check(mx, f"Pooling(a, pool_type='avg', {window}{options}", [normal(1, 2, 7, 5)], "float64")


def test_a_region_of_no_image_gives_zeros(mx):
    """Feature pyramids mask regions so. MXNet's CPU kernel leaves their output unwritten."""
    import torch

    symbol, arrays, model = converted(
        mx, "contrib.ROIAlign(a, b, (2, 2), 0.5, 2)", [IMAGE, ROIS], "float64"
    )
    expected, rois = symbol.eval(**arrays)[0].asnumpy(), ROIS.copy()
    expected[::3], rois[::3] = 0, -1
    np.testing.assert_allclose(model(torch.tensor(IMAGE), torch.tensor(rois)), expected, atol=1e-9)


FIRST_OF_A_KIND = {case.id.partition("(")[0]: case for case in CASES[::-1]}


@pytest.mark.parametrize(("expression", "inputs"), FIRST_OF_A_KIND.values())
def test_the_exported_program_is_right_for_other_values(mx, expression, inputs):
    import torch

    *_, model = converted(mx, expression, inputs, "float32")
    inputs = [torch.tensor(x, dtype=torch.float32) for x in inputs]
    program = torch.export.export(model, tuple(map(torch.zeros_like, inputs)))
    torch.testing.assert_close(program.module()(*inputs), model(*inputs))


@pytest.mark.parametrize(
    ("expression", "inputs"),
    [
        *each([ROWS], "contrib.box_nms(a, topk=0)", "contrib.box_nms(a, out_format='center')"),
        *each(
            [ANCHORS, LABELS, normal(3, 4, 90)],
            "contrib.MultiBoxTarget(a, b, c, minimum_negative_samples=3)",
        ),
    ],
)
def test_what_has_no_exact_rule_is_refused(mx, expression, inputs):
    with pytest.raises(ConversionError, match="cannot be converted exactly"):
        converted(mx, expression, inputs, "float32")
