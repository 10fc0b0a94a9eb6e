"""Each rule against MXNet's operator, forward and backward. Not through the built-in check."""

import runpy

import numpy as np
import pytest

from neutral_train.errors import ConversionError
from neutral_train_torch import from_mxnet
from support import ROOT
from support.operator_cases import BOTH, CASES, CUBE, FLOAT32_CASES, IMAGE, ROWS, call, cases

pytestmark = pytest.mark.needs("torch", "mxnet")


def exported(mx, symbol, shapes, dtype, random):
    """Write the two files. Return every variable's value."""
    given = dict(zip("abc", shapes, strict=False))
    arguments, _, states = symbol.infer_shape(**given)
    names = [*symbol.list_arguments(), *symbol.list_auxiliary_states()]
    values = {}
    for name, shape in zip(names, [*arguments, *states], strict=True):
        draw = random.uniform(0.5, 1.5, shape) if name.endswith("var") else random.randn(*shape)
        values[name] = mx.nd.array(draw, dtype=dtype)
    symbol.save("m-symbol.json", remove_amp_cast=False)
    mx.nd.save(
        "m.params", {"unused": mx.nd.ones(1)} | {n: v for n, v in values.items() if n not in given}
    )
    return values


def check(mx, expression, shapes, dtype="float64", backward=True, modes=(True,), tolerance=1e-6):
    """`expression` is written in the operators of mx.sym, of the inputs a, b and c."""
    import torch

    from neutral_train_convert.conversion import convert_and_verify
    from neutral_train_convert.files import read_export

    scope = {**vars(mx.sym), **{name: mx.sym.var(name) for name in "abc"}}
    symbol, random = eval(expression, scope), np.random.RandomState(0)
    inputs = [name for name in symbol.list_inputs() if name in tuple("abc")]
    values = exported(mx, symbol, shapes, dtype, random)
    for training, knows_ranks in zip(
        modes * 2, [False] * len(modes) + [True] * len(modes), strict=True
    ):
        given = [values[name].shape for name in inputs] * knows_ranks
        export = read_export("m-symbol.json", "m.params")
        converted = convert_and_verify(export, given, False).converted
        model = converted.model.to(getattr(torch, dtype)).train(training)
        arrays = {name: value.copy() for name, value in values.items()}
        for name in symbol.list_arguments():
            arrays[name].attach_grad()
        with (mx.autograd.record if backward else mx.autograd.pause)(train_mode=training):
            theirs = mx.nd.CachedOp(symbol)(*(arrays[name] for name in symbol.list_inputs()))
        theirs = theirs if isinstance(theirs, list) else [theirs]
        leaves = {
            n: torch.tensor(values[n].asnumpy(), requires_grad=True) for n in converted.inputs
        }
        ours = model(*leaves.values())
        ours = ours if isinstance(ours, tuple) else [ours]
        close = {"rtol": tolerance, "atol": tolerance, "err_msg": converted.source.code}
        for own, other in zip(ours, theirs, strict=True):
            assert own.shape == other.shape, converted.source.code
            np.testing.assert_allclose(own.detach().numpy(), other.asnumpy(), **close)
        if not backward:
            continue
        weights = [random.randn(*each.shape).astype(each.dtype) for each in theirs]
        mx.autograd.backward(
            theirs, [mx.nd.array(w, dtype=w.dtype) for w in weights], train_mode=training
        )
        total = sum((y * torch.tensor(w)).sum() for y, w in zip(ours, weights, strict=True))
        if total.requires_grad:
            total.backward()
        state = model.state_dict(keep_vars=True)
        for name, leaf in (
            leaves | {n: state[p[0]] for n, p in converted.source.places.items()}
        ).items():
            if leaf.requires_grad:
                own = np.zeros(leaf.shape) if leaf.grad is None else leaf.grad.numpy()
                np.testing.assert_allclose(own, arrays[name].grad.asnumpy(), **close)
    return model, arrays


@pytest.mark.parametrize(("expression", "shapes"), CASES)
def test_forward_and_backward(mx, expression, shapes):
    check(mx, expression, shapes, tolerance=1e-5 if "Bilinear" in expression else 1e-6)


@pytest.mark.parametrize(
    ("expression", "shapes"),
    [
        *cases(
            [CUBE],
            "topk(a, k=2)",
            "topk(a, k=0, ret_typ='both', dtype='int32')",
            "argsort(a, 1, False)",
        ),
        *cases(
            [CUBE], "shape_array(a)", "size_array(a)", "cast(a * 3, 'int32')", "cast(a, 'float64')"
        ),
        *cases([CUBE], "broadcast_div(cast(a * 9, 'int64'), slice_axis(shape_array(a), 0, 1, 2))"),
        *cases(
            [CUBE], "cast(a * 9, 'int32') / 2", "broadcast_mod(cast(a * 9, 'int64'), size_array(a))"
        ),
        *cases([ROWS], "gamma(a * 2)"),
        *cases([(4, 5, 3)], "image.to_tensor(cast(abs(a) * 50, 'uint8'))"),
        *cases([(2, 4, 5, 3)], "image.to_tensor(a)"),
        *cases([(3, 2, 4), (2, 3)], "CTCLoss(a, ones_like(b))"),  # They cannot fit.
        *cases([(4,)], "a + arange(4)", "a + arange(1, 4, 1.5, repeat=2)", "a + zeros((4,))"),
        *cases(
            [ROWS], "one_hot(round(a * 2), 3)", "one_hot(round(a), 2, on_value=3, off_value=-1)"
        ),
        *cases(
            [ROWS], "LeakyReLU(a, act_type='selu')", "SequenceLast(a)", "SequenceLast(a, axis=1)"
        ),  # MXNet's gradients are wrong.
        *cases(
            [CUBE],
            *call("SoftmaxOutput(a", multi_output=BOTH),
            "SoftmaxOutput(a, preserve_shape=True)",
        ),
        *cases([ROWS], *(f"{n}RegressionOutput(a)" for n in ("Linear", "Logistic", "MAE"))),
        *cases(
            [(2, 9, 4), (1, 9, 4)],
            *call(
                "contrib.box_decode(a, b, 0.1, 0.2, 0.3, 0.4",
                clip=[-1, 0.2],
                format=["corner", "center"],
            ),
        ),
    ],
)
def test_forward_alone(mx, expression, shapes):
    is_training = "Output(" not in expression  # A loss head gives logits in training.
    check(mx, expression, shapes, "float32", False, (is_training,), tolerance=1e-5)


BOXES = "concat(round(a), slice_axis(b, 2, 0, 1), tanh(c) - 1, tanh(c * 3) + 1.5, dim=2)"


@pytest.mark.parametrize(
    ("expression", "shapes"),
    [
        *cases(
            [IMAGE], "Crop(a, h_w=(3, 4), offset=(1, 2))", "Crop(a, h_w=(4, 3), center_crop=True)"
        ),
        *cases([IMAGE, (2, 4, 3, 3)], "Crop(a, b, center_crop=True)"),
        *cases(
            [CUBE],
            "InstanceNorm(a)",
            "SoftmaxActivation(a, mode='channel')",
            "SoftmaxActivation(Flatten(a))",
        ),
        *cases(
            [IMAGE],
            "LRN(a, nsize=3, alpha=0.5)",
            "contrib.SyncBatchNorm(a, key='k', fix_gamma=False)",
        ),
        *cases(
            [(2, 30, 1), (2, 30, 1), (2, 30, 2)],
            *call(
                f"contrib.box_nms({BOXES}, id_index=0",
                topk=[-1, 6],
                force_suppress=BOTH,
                background_id=[-1, 0],
            ),
        ),
        *cases([(2, 30, 1), (2, 30, 1), (2, 30, 2)], f"contrib.box_nms({BOXES}, 0.3, -0.5)"),
        *FLOAT32_CASES,
    ],
)
def test_operators_in_float32(mx, expression, shapes):
    check(mx, expression, shapes, "float32", tolerance=1e-4)


@pytest.mark.parametrize("dtype", ["float64", "float32"])  # The second runs other kernels.
@pytest.mark.parametrize("convention", ["valid", "full"])
@pytest.mark.parametrize("kind", ["'max'", "'avg'", "'avg', count_include_pad=False", "'sum'"])
def test_pooling(mx, kind, convention, dtype):
    for kernel, stride, pad in [(3, 2, 0), (3, 2, 1), (2, 2, 0), (3, 1, 2), (3, 3, 1)]:
        window = f"kernel={(kernel,) * 2}, stride={(stride,) * 2}, pad={(pad,) * 2}"
        expression = f"Pooling(a, pool_type={kind}, {window}, pooling_convention='{convention}')"
        # This kernel's gradient does not fit its own output. In float64 it does.
        is_faulty = (dtype, convention) == ("float32", "full") and "avg" in kind
        check(mx, expression, [(1, 2, 7, 6)], dtype, backward=not is_faulty, tolerance=1e-5)


def test_a_window_that_starts_in_the_padding_is_kept(mx):
    window = "kernel=(2, 2), stride=(2, 2), pad=(1, 1), pooling_convention='full'"
    check(mx, f"Pooling(a, {window})", [(1, 1, 5, 5)])


@pytest.mark.parametrize(
    ("shape", "axis"), [(IMAGE, 1), (ROWS, 1), (CUBE, -1), ((2, 2, 2, 3, 2), 1)]
)
@pytest.mark.parametrize("options", [*call("", fix_gamma=BOTH, use_global_stats=BOTH)])
def test_batch_norm(mx, shape, axis, options):
    expression = f"BatchNorm(a, axis={axis}, momentum=0.75, eps=0.01, name='bn'{options}"
    model, arrays = check(mx, expression, [shape], modes=(False, True))
    [layer] = model.children()
    np.testing.assert_allclose(layer.running_mean, arrays["bn_moving_mean"].asnumpy(), atol=1e-7)
    assert layer.weight.requires_grad == ("fix_gamma=False" in options)


@pytest.mark.parametrize(
    "options", [*call("Dropout(a, 0.25", axes=[(), (0, 2)], mode=["training", "always"])]
)
def test_dropout(mx, options):
    import torch

    exported(
        mx, eval(options, {**vars(mx.sym), "a": mx.sym.var("a")}), [CUBE], "float32", np.random
    )
    model, ones = from_mxnet("m-symbol.json", "m.params", verify=False), torch.ones(3, 4000, 2)
    torch.manual_seed(0)
    dropped = model(ones)
    assert dropped.unique().tolist() == pytest.approx([0, 4 / 3])
    assert float((dropped == 0).float().mean()) == pytest.approx(0.25, abs=0.03)
    assert bool((dropped == dropped[:1, :, :1]).all()) == ("(0, 2)" in options)
    assert torch.equal(model.eval()(ones), ones) == ("training" in options)


LIKE = "random.{}_like(a, {})"
A, B = "(a + 2)", "(a + 0.4)"


@pytest.mark.parametrize(
    "draw",
    [
        *(
            f"a + random.{each}shape=(100, 200))"
            for each in (
                "uniform(",
                "uniform(-1, 3, ",
                "normal(",
                "normal(2, 0.5, ",
                "gamma(2, 3, ",
            )
        ),
        "a + cast(random.randint(-2, 5, (100, 200)), 'float32')",
        *(
            LIKE.format(*each)
            for each in [
                ("uniform", "low=-1, high=3"),
                ("normal", "loc=2, scale=0.5"),
                ("gamma", "alpha=0.5, beta=3"),
                ("exponential", "lam=4"),
                ("poisson", "lam=4"),
                ("negative_binomial", "k=3, p=0.25"),
                ("generalized_negative_binomial", "mu=3, alpha=0.5"),
                ("generalized_negative_binomial", "mu=3, alpha=0"),
            ]
        ),
        f"sample_uniform({B}, {A})",
        f"sample_normal({A}, {B}, shape=(2, 1))",
        *(f"sample_{name}({A}, {B})" for name in ("gamma", "negative_binomial")),
        f"sample_generalized_negative_binomial({A}, {B})",
        *(f"sample_{name}({A}, shape=2)" for name in ("exponential", "poisson")),
        "sample_multinomial(softmax(a + contrib.arange_like(a) % 200 / 50), shape=(20, 10))",
        "sample_multinomial(softmax(stack(a, a + 1, a, axis=2)), dtype='float32')",
        "sample_multinomial(softmax(a + contrib.arange_like(a) % 200 / 50), 200, True)[1]",
    ],
)
def test_random_values_have_the_distribution_of_mxnets(mx, draw):
    import torch

    symbol = eval(draw, {**vars(mx.sym), "a": mx.sym.var("a")})
    symbol.save("m-symbol.json")
    mx.nd.save("m.params", {"unused": mx.nd.ones(1)})
    model, zeros = from_mxnet("m-symbol.json", "m.params", verify=False), torch.zeros(100, 200)
    torch.manual_seed(0)
    mx.random.seed(0)
    ours = model.eval()(zeros).numpy()
    theirs = symbol.eval(a=mx.nd.zeros((100, 200)))[0].asnumpy()
    assert (ours.shape, ours.dtype) == (theirs.shape, theirs.dtype)
    # Kolmogorov and Smirnov's distance, of which 0.025 has a chance below 1e-5.
    points = np.quantile(theirs, np.linspace(0, 1, 50)) + 1e-4
    shares = [(each.reshape(-1, 1) <= points).mean(0) for each in (ours, theirs)]
    np.testing.assert_allclose(*shares, atol=0.025)
    assert not np.array_equal(model(zeros), ours)
    if "sample_" in draw and "multinomial" not in draw:
        assert not model(zeros.requires_grad_()).requires_grad


DEFORMABLE = [
    ("pad=(1, 1)", 1, (7, 6)),
    ("stride=(2, 1), dilate=(1, 2), pad=(0, 2), num_group=2, no_bias=True", 2, (3, 6)),
]


@pytest.mark.parametrize(("options", "groups", "size"), DEFORMABLE)
def test_modulated_deformable_convolution(mx, options, groups, size):
    import torch

    settings = f"kernel=(3, 3), num_filter=2, num_deformable_group={groups}, {options}"
    shapes = [IMAGE, (2, 18 * groups, *size), (2, 9 * groups, *size)]
    expression = f"contrib.ModulatedDeformableConvolution(a, b * 2, c, {settings})"
    model, _ = check(mx, expression, shapes, backward=False)
    torch.manual_seed(0)
    names, weights = zip(*model.named_parameters(), strict=True)
    inputs = [torch.randn(shape, dtype=torch.float64, requires_grad=True) for shape in shapes]

    def forward(*tensors):
        return torch.func.functional_call(
            model, dict(zip(names, tensors[3:], strict=True)), tensors[:3]
        )

    assert torch.autograd.gradcheck(forward, [*inputs, *weights], fast_mode=True)


@pytest.mark.parametrize(("options", "groups", "size"), DEFORMABLE)
def test_deformable_convolution(mx, options, groups, size):
    settings = f"kernel=(3, 3), num_filter=2, num_deformable_group={groups}, {options}"
    expression = f"contrib.DeformableConvolution(a, b * 2, {settings})"
    check(mx, expression, [IMAGE, (2, 18 * groups, *size)], backward=False)


def test_all_that_is_unsupported_is_listed_at_once(mx):
    a = mx.sym.var("a")
    nhwc = mx.sym.Pooling(a, kernel=(2, 2), layout="NHWC", name="pool")
    random = mx.sym.LeakyReLU(mx.sym.shuffle(nhwc, name="first"), act_type="rrelu")[0]
    mx.sym.shuffle(mx.sym.relu(random, surprise=1), name="second").save("m-symbol.json")
    mx.nd.save("m.params", {"unused": mx.nd.ones(1)})
    with pytest.raises(ConversionError) as raised:
        from_mxnet("m-symbol.json", "m.params")
    for part in (
        "layout=NHWC (at pool)",
        "_shuffle has no rule (at first, second)",
        "rrelu",
        "surprise=1",
    ):
        assert part in str(raised.value)


def test_the_docs_list_the_rules_that_there_are():
    script = runpy.run_path(str(ROOT / "docs/make_operators.py"))
    assert script["PAGE"].read_text() == script["page"](), "Run `python docs/make_operators.py`."
