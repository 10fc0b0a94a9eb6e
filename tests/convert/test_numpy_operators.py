"""NumPy mode's rules against MXNet, forward and backward. Not through the built-in check."""

from pathlib import Path

import numpy as np
import pytest

from neutral_train.errors import ConversionError
from neutral_train_torch import from_mxnet
from support.operator_cases import BOTH, CUBE, ROWS, call, cases

pytestmark = [pytest.mark.needs("torch", "mxnet"), pytest.mark.usefixtures("numpy_mode")]


def written(mx, expression):
    """`expression` is in the functions of mx.np and in npx, of the inputs a and b."""
    inputs = {name: mx.sym.var(name).as_np_ndarray() for name in "ab"}
    symbol = eval(expression, {**vars(mx.sym.np), "npx": mx.sym.npx, **inputs})
    symbol.save("m-symbol.json")
    mx.npx.save("m.params", {"unused": mx.np.ones(())})
    return symbol


def check(mx, expression, shapes, backward=True):
    import torch

    from neutral_train_convert.conversion import convert_and_verify
    from neutral_train_convert.files import read_export

    symbol, random = written(mx, expression), np.random.RandomState(0)
    given = dict(zip("ab", shapes, strict=False))
    values = [np.asarray(random.randn(*given[name]), "float32") for name in symbol.list_inputs()]
    arrays = list(map(mx.np.array, values))
    for array in arrays:
        array.attach_grad()
    with (mx.autograd.record if backward else mx.autograd.pause)():
        theirs = mx.nd.CachedOp(symbol)(*arrays)
    expected, weights = theirs.asnumpy(), np.asarray(random.randn(*theirs.shape), "float32")
    if backward:
        theirs.backward(mx.np.array(weights))
    for known in ([], [each.shape for each in values]):  # Rules differ where ranks are known.
        model = convert_and_verify(read_export("m-symbol.json", "m.params"), known, False)[0].model
        leaves = [torch.tensor(each, requires_grad=True) for each in values]
        ours = model(*leaves)
        found = ours.detach().numpy()
        assert (found.shape, found.dtype.kind) == (expected.shape, expected.dtype.kind)
        np.testing.assert_allclose(found * 1, expected * 1, 1e-4, 1e-5)
        if backward:
            ours.backward(torch.tensor(weights))
            for leaf, array in zip(leaves, arrays, strict=True):
                own = np.zeros(leaf.shape) if leaf.grad is None else leaf.grad.numpy()
                np.testing.assert_allclose(own, array.grad.asnumpy(), 1e-4, 1e-5)


def each(template, names):
    return [template.format(name) for name in names.split()]


AXES = {"axis": [None, 1, (0, -1)], "keepdims": BOTH}


@pytest.mark.parametrize(
    ("expression", "shapes"),
    [
        *cases(
            [ROWS],
            *each("{}(a * 2)", "abs negative sign square exp expm1 sin cos tan sinh cosh tanh"),
            *each("{}(a)", "arctan arcsinh degrees radians cbrt npx.relu npx.sigmoid"),
            *each("a * {}(a * 2)", "ceil floor trunc fix rint copy zeros_like ones_like"),
            *each("{}(a * a + 1.5)", "log log2 log10 log1p sqrt reciprocal arccosh"),
            *each("{}(tanh(a) / 2)", "arcsin arccos arctanh"),
            *each("a {} -0.7", "+ - * / %"),
            *each("1.5 {} a", "- / %"),
            *("a ** 2", "power(2, a)", "maximum(a, 0.3)", "clip(a, None, 0.5)"),
            *(
                "a * where(a > 0, 1, 3)",
                "a * (a > 0)",
                "a * (a > 0).astype('float32')",
                "a.T",
                "tril(a, 1)",
                "trace(a)",
            ),
            *("a + arange(4)", "a + ones((3, 1))", "a * eye(3, 4, 1)", "a + zeros(())"),
            *("a * full_like(a, 2.5)", "a.sum().reshape(1)", "a[:1, :1].reshape(())"),
        ),
        *cases(
            [CUBE, (3, 1)],
            *each("a {} b", "+ - * / %"),
            *each("{}(a, b)", "maximum minimum arctan2 hypot"),
            *("abs(a) ** b", "where(b > 0, a, b)", "a * b.sum()"),
        ),
        *cases(
            [CUBE],
            *(c for name in ("sum", "mean", "max") for c in call(f"{name}(a", **AXES)),
            *("a.min(axis=1)", "a.prod(axis=1)", "prod(a)"),
            *("a.sum(axis=1, dtype='float32')", "cumsum(a)", "cumsum(a, 1)", "diff(a, 2, 1)"),
            *call("linalg.norm(a", axis=[None, 1, (1, 2)], keepdims=BOTH),
            *("linalg.norm(a, 1, -1)", "a.reshape(-1, 6)", "a.transpose(1, 0, 2)", "a.flatten()"),
            *each("npx.reshape(a, {})", "(-2,-1) (-5,-2) (-2,-4) (-2,-2,-6,2,-1) (4,6)"),
            *each("npx.reshape(a, {}, reverse=True)", "(-1,-2) (-4,-5) (-4,-1,2,-6)"),
            *each("a[{}]", "1 :,-1 1,2,3 :,1:,::2"),
            *("squeeze(a[:1, :1])", "squeeze(a[:1, :1], 1)", "expand_dims(a, -1)"),
            *("moveaxis(a, 0, -1)", "swapaxes(a, 0, 2)", "flip(a, 1)", "flip(a)"),
            *(
                "roll(a, 2)",
                "roll(a, 1, (0, 2))",
                "roll(a, (1, -1), (1, 2))",
                "diagonal(a, 1, 1, 2)",
            ),
            *("broadcast_to(a[:, :1], (5, 2, 3, 4))", "tile(a, (2, 1))", "repeat(a, 2, 1)"),
            *("npx.softmax(a, axis=1)", "npx.batch_flatten(a)", "npx.leaky_relu(a)"),
            *("take(a, a.argmax(axis=1), 1, 'clip')", "take(a, a[0].argmax(), 2, 'wrap')"),
            *("npx.pick(a, a.argmin(axis=-1))", "pad(a, ((0, 0), (1, 2), (3, 0)))"),
        ),
        *cases(
            [CUBE, CUBE],
            *each("concatenate([a, b], {})", "0 -1 None"),
            *each("{}([a, b])", "stack vstack hstack dstack"),
            *("column_stack([a[0], b[0]])", "tensordot(a, b, ((0, 2), (0, 2)))"),
            *("einsum('bik, bjk -> bij', a, b)", "einsum('...k,...k', a, b)"),
            "npx.batch_dot(a, b, transpose_b=True)",
        ),
        *(
            case
            for shapes in ([CUBE, (4, 2)], [CUBE, (4,)], [(4,), (4,)], [CUBE, (2, 4, 3)])
            for case in cases(shapes, "dot(a, b)", "matmul(a, b)")
        ),
        *cases([CUBE, ROWS], "tensordot(a, b)"),
    ],
)
def test_forward_and_backward(mx, expression, shapes):
    check(mx, expression, shapes)


@pytest.mark.parametrize(
    "expression",
    [
        *("where(a > 0, a, 2)", "where(a[0] > 0, -1.5, a)", "where(a > 0, a[0], 2)"),
        *call("var(a", **AXES),
        *("a.std(axis=1, ddof=1)", "std(a * (a > 9), 0)", "(a * 0).max() + a.sum().max()"),
    ],
)
def test_where_only_the_trainer_has_mxnets_true_gradient(mx, expression):
    from neutral_train_mxnet.substitution import substituting

    check(mx, expression, [CUBE], backward=False)
    with substituting():
        check(mx, expression, [CUBE])


HALVES, WHOLE = "(floor(a * 4) / 2)", "(a * 5).astype('int64')"


@pytest.mark.parametrize(
    ("expression", "shapes"),
    [
        *cases(
            [CUBE],
            *each(f"{HALVES} {{}} 0.5", "== != > >= < <="),
            *each("{}(log(a) / floor(a))", "isnan isinf isfinite isposinf isneginf"),
            *each(f"{WHOLE} {{}}", "+2 *0.5 /2 %3 -1.0"),
            *(f"around({HALVES})", f"rint({HALVES})", "around(a, 1)", "nan_to_num(log(a), nan=2)"),
            *("logical_not(floor(a))", "invert(a > 0)", "1 - (a > 0)", "(a > 0).sum(axis=1)"),
            *(f"{WHOLE}.mean(axis=0)", f"{WHOLE} / ({WHOLE} * 2 + 1)", "floor(a).astype('bool')"),
            *("a.argmax()", "a.argmin(axis=1)", "all(a > -1, axis=1)", "any(a > 1)"),
            *("ones_like(a, dtype='int32')", "argsort(a, 1)", "sort(a)"),
            f"bitwise_and({WHOLE}, 6)",
        ),
        *cases(
            [CUBE, (3, 1)],
            *each("floor(a) {} floor(b)", "== != > >= < <="),
            *each(f"bitwise_{{}}({WHOLE}, (b * 9).astype('int64'))", "and or xor"),
            "copysign(a, b)",
        ),
    ],
)
def test_forward_alone(mx, expression, shapes):
    check(mx, expression, shapes, backward=False)


@pytest.mark.parametrize(
    ("draw", "mean", "deviation"), [("uniform(1, 4", 2.5, 0.75**0.5), ("normal(1, 4", 1, 4)]
)
def test_draws(mx, draw, mean, deviation):
    import torch

    written(mx, f"a + random.{draw}, size=(200, 100))")
    torch.manual_seed(0)
    drawn = from_mxnet("m-symbol.json", "m.params", verify=False)(torch.zeros(()))
    assert drawn.shape == (200, 100)
    assert (drawn.mean().item(), drawn.std().item()) == pytest.approx((mean, deviation), abs=0.1)


@pytest.mark.parametrize(
    ("expression", "words"),
    [
        ("a.sum(axis=())", r"_np_sum with axis=\(\)"),
        ("linalg.norm(a, 2, (0, 1))", "singular values"),
        ("pad(a, ((1, 1),), 'edge')", "mode=edge"),
        ("einsum('i\"+exit()+\"', a)", "subscripts="),
        ("random.normal(a, 1)", "an array as a parameter"),
    ],
)
def test_refusals(mx, expression, words):
    written(mx, expression)
    with pytest.raises(ConversionError, match=words):
        from_mxnet("m-symbol.json", "m.params", verify=False)


def test_a_block_that_was_never_meant_to_be_hybridized(mx):
    import torch

    from neutral_train_convert.conversion import convert_and_verify
    from neutral_train_convert.mxnet_graphs.tracing import export

    class Net(mx.gluon.nn.Block):
        def __init__(self):
            super().__init__()
            self.norm, self.gru = mx.gluon.nn.BatchNorm(), mx.gluon.rnn.GRU(4, layout="NTC")
            self.scale = self.params.get("scale", shape=(4,))

        def forward(self, x):
            y = self.gru(mx.npx.relu(self.norm(x))) * self.scale.data()
            return mx.np.where(y > 0, y, -1).var(axis=1), y.mean()

    net, x = Net(), np.random.RandomState(0).randn(5, 3, 6).astype("float32")
    net.initialize(mx.init.Normal(1))
    conversion = convert_and_verify(*export(net, "net", [(2, 3, 6)]))
    assert conversion.verdict.startswith("Verified")
    found = conversion.converted.model.eval()(torch.tensor(x))
    for ours, theirs in zip(found, net(mx.np.array(x)), strict=True):
        np.testing.assert_allclose(ours.detach().numpy(), theirs.asnumpy(), atol=1e-5)
        assert ours.shape == theirs.shape


@pytest.mark.parametrize("is_numpys", BOTH)
def test_an_export_of_one_mode_is_verified_in_the_other(mx, is_numpys):
    from neutral_train.cli import main
    from neutral_train_mxnet.numpy_mode import mode

    with mode(is_numpys, is_numpys):
        net = mx.gluon.nn.HybridSequential()
        net.add(mx.gluon.nn.Conv2D(2, 3), mx.gluon.nn.BatchNorm(), mx.gluon.nn.Dropout(0.5))
        net.add(mx.gluon.nn.HybridLambda(lambda F, x: (x * 2).mean()))
        net.initialize()
        net.hybridize()
        net((mx.np if is_numpys else mx.nd).ones((1, 3, 5, 5)))
        net.export("net")
    with mode(not is_numpys, not is_numpys):
        assert main(["convert", "net-symbol.json"]) == 0
    assert Path("converted/test_model.py").exists()
