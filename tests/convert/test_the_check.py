"""The built-in check passes what is right, fails what is wrong, and says what it left out."""

import sys
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import load_file

import neutral_train as nt
from neutral_train.cli import main
from neutral_train.errors import ConversionError
from neutral_train_convert import operator
from neutral_train_torch import from_mxnet

pytestmark = pytest.mark.needs("torch", "mxnet")


@pytest.fixture
def convert(mx, caplog):
    """Converts an expression of mx.sym's operators in x. Returns the model and what was said."""

    def run(expression, *shapes):
        names = {name: mx.sym.var(name) for name in ("x", "data0", "data1")}
        shorthands = {"dense": lambda x: mx.sym.FullyConnected(x, num_hidden=4), **names}
        symbol = eval(expression, {**vars(mx.sym), **shorthands})
        given = dict(zip(sorted(names.keys() & symbol.list_inputs()), shapes, strict=True))
        arguments, _, states = symbol.infer_shape(**given)
        every = zip(
            [*symbol.list_arguments(), *symbol.list_auxiliary_states()],
            [*arguments, *states],
            strict=True,
        )
        random = np.random.RandomState(0)
        weights = {
            name: mx.nd.array(random.uniform(0.1 if name.endswith("var") else -1, 1, shape))
            for name, shape in every
            if name not in given and not name.endswith("label")
        }
        symbol.save("m-symbol.json")
        mx.nd.save("m.params", weights)
        caplog.set_level("INFO")
        return from_mxnet("m-symbol.json", "m.params", input_shapes=shapes), caplog.text

    return run


@pytest.mark.parametrize(
    ("expression", "shape", "said"),
    [
        ("tanh(dense(log(x)))", (2, 32), "gradients within"),
        ("dense(log(-abs(x)))", (2, 32), "Not verified"),
        ("dense(LeakyReLU(dense(x), act_type='prelu'))", (2, 4), "gradients within"),
        ("SoftmaxOutput(LeakyReLU(dense(x), act_type='gelu'))", (2, 4), "logits in training"),
        ("SoftmaxActivation(dense(x))", (2, 4), "gradients within"),
        ("LeakyReLU(dense(x), act_type='selu')", (2, 4), "central differences"),
        ("SoftmaxOutput(dense(BlockGrad(dense(x))))", (2, 4), "gradients within"),
        ("BatchNorm(dense(x))", (1, 8), "at 2x8"),
        (
            "broadcast_mul(Embedding(x, input_dim=3, output_dim=2), expand_dims(x != 0, -1))",
            (2, 5),
            "gradients within",
        ),
        ("max(repeat(InstanceNorm(x), 2, axis=2), axis=2)", (2, 3, 4), "float32"),
        ("topk(relu(dense(x) - 99), k=2, ret_typ='both')", (2, 4), "compared without ties"),
    ],
)
def test_a_right_conversion_passes(convert, expression, shape, said):
    assert said in convert(expression, shape)[1]


@pytest.mark.parametrize(
    ("expression", "name", "wrong", "said"),
    [
        ("tanh(dense(log(x)))", "tanh", "{} * 100", "output 0"),
        ("tanh(dense(x))", "tanh", "({} * 1.0001).tanh()", "output 0"),
        ("dense(x) + BlockGrad(dense(x))", "BlockGrad", "{}", "gradient of"),
        ("SoftmaxOutput(tanh(dense(x)))", "tanh", "{0}.tanh().detach() + 0 * {0}", "gradient of"),
        ("tanh(dense(x))", "tanh", "F.nope({})", "nope"),
        ("tanh(dense(x))", "tanh", "{} +", "tanh has a rule that wrote"),
    ],
)
def test_a_wrong_one_fails(convert, monkeypatch, expression, name, wrong, said):
    monkeypatch.setitem(operator.USERS_RULES, name, lambda op: wrong.format(op.x))
    with pytest.raises(ConversionError, match=said):
        convert(expression, (2, 4))


def test_inputs_keep_the_order_of_the_call_not_of_their_use(convert):
    model, _ = convert("0 * dense(data1) - data0", (2, 4), (2, 3))
    import torch

    assert model(torch.ones(2, 4), torch.zeros(2, 3)).tolist() == [[-1] * 4] * 2


def test_a_dense_layer_still_flattens_after_a_flat_example(convert):
    model, _ = convert("dense(x / 255)", (2, 6))
    assert nt.predict(model, np.ones((5, 1, 6))).shape == (5, 4)


def test_a_mismatch_names_its_node(convert, monkeypatch):
    monkeypatch.setitem(operator.USERS_RULES, "sin", lambda op: f"{op.x}.cos()")
    with pytest.raises(ConversionError, match=r"at middle \(sin of 2x4, in training\)"):
        convert("dense(sin(dense(x), name='middle'))", (2, 4))


def test_a_network_that_magnifies_rounding_passes(convert):
    assert "Verified" in convert("sin(1e3 * dense(" * 8 + "x" + "))" * 8, (2, 4))[1]


@pytest.mark.parametrize(
    ("wrong", "shape"), [("{}.reshape(2, -1)", (2, 3, 4, 4)), ("{}.reshape(-1, 48)", (2, 3, 4, 4))]
)
def test_a_baked_in_length_shows_at_the_second_size(convert, monkeypatch, wrong, shape):
    monkeypatch.setitem(operator.USERS_RULES, "Flatten", lambda op: wrong.format(op.x))
    with pytest.raises(ConversionError, match="Flatten of 3x3x7x10"):
        convert("Flatten(x)", shape)


@pytest.mark.parametrize(
    ("expression", "name", "wrong"),
    [
        ("Dropout(x, 0.5)", "Dropout", "F.dropout({}, 0.4, self.training)"),
        ("Dropout(x, 0.5)", "Dropout", "F.dropout({}, 0.5, True)"),
        ("Dropout(x, 0.5)", "Dropout", "F.dropout1d({}, 0.5, self.training)"),
        ("Dropout(x, 0.5)", "Dropout", "F.dropout({0}.detach(), 0.5, self.training)"),
        ("Dropout(x, 0.5)", "Dropout", "{} * 1"),
        ("x + random.normal(shape=(4, 8))", "_random_normal", "1.2 * torch.randn(4, 8)"),
        ("x + random.normal(shape=(4, 8))", "_random_normal", "(torch.rand(4, 8) - 0.5) * 12**0.5"),
        ("x + random.normal(shape=(4, 8))", "_random_normal", "torch.randn(4, 1).expand(4, 8)"),
    ],
)
def test_a_draw_from_another_distribution_fails(convert, monkeypatch, expression, name, wrong):
    def wrong_rule(op):
        op.ignore("p", "shape", "loc", "scale", "dtype")
        return wrong.format(*op.inputs)

    monkeypatch.setitem(operator.USERS_RULES, name, wrong_rule)
    with pytest.raises(ConversionError, match="differs from MXNet"):
        convert(expression, (4, 8))


def test_stored_indices_are_not_perturbed(mx):
    picked = mx.sym.gather_nd(mx.sym.var("x"), mx.sym.var("places"))
    picked.save("m-symbol.json")
    mx.nd.save("m-0000.params", {"places": mx.nd.array([[0, 1] * 20])})
    assert main(["convert", "m", "2x3"]) == 0
    assert not [name for name in load_file("converted/recording.safetensors") if "changed/" in name]


@pytest.mark.parametrize(
    ("expression", "shapes", "is_valid"),
    [
        (
            "Embedding(split(b, 2)[1].flatten(), input_dim=7, output_dim=2)",
            {"b": (50, 4)},
            lambda b: set(b.flat) == set(range(7)),
        ),
        ("pick(a, b)", {"a": (50, 3), "b": (50,)}, lambda b: set(b) == {0, 1, 2}),
        (
            "SequenceLast(a, b, use_sequence_length=True)",
            {"a": (4, 50, 3), "b": (50,)},
            lambda b: {4} < set(b) <= {1, 2, 3, 4},
        ),
        ("CTCLoss(a, b)", {"a": (9, 50, 5), "b": (50, 2)}, lambda b: set(b.flat) == {1, 2, 3}),
        (
            "ROIPooling(a, b, (2, 2), 1)",
            {"a": (1, 1, 20, 20), "b": (50, 5)},
            lambda b: not b[:, 0].any() and (b[:, 1:3] < b[:, 3:]).all() and 10 < b.max() <= 20,
        ),
    ],
)
def test_made_up_inputs_are_valid(mx, expression, shapes, is_valid):
    from neutral_train_convert.export import Export
    from neutral_train_convert.mxnet_graphs.examples import examples

    symbol = eval(expression, {**vars(mx.sym), "a": mx.sym.var("a"), "b": mx.sym.var("b")})
    assert is_valid(examples(Export("it", {"both": symbol.tojson()}, {}), shapes)["b"])


@pytest.mark.parametrize(
    ("stated", "size", "said"),
    [
        ((0, 2, 9, 7), (9, 7), "at 2x2x9x7"),
        ((64, 2, 9, 7), (9, 7), "at 2x2x9x7"),
        (None, (19, 19), "at 2x2x19x19"),
        (None, (7, 401), ""),
    ],
)
def test_the_shape_comes_from_the_graph_or_is_asked_for(mx, capsys, stated, size, said):
    features = mx.sym.Convolution(mx.sym.var("data", shape=stated), kernel=(1, 1), num_filter=1)
    symbol = mx.sym.FullyConnected(features, num_hidden=2)
    shapes = zip(symbol.list_arguments(), symbol.infer_shape(data=(2, 2, *size))[0], strict=True)
    symbol.save("m-symbol.json")
    mx.nd.save("m-0000.params", {name: mx.nd.ones(s) for name, s in shapes if name != "data"})
    assert main(["convert", "m"]) == (0 if said else 2)
    assert (said or "needs a shape") in "".join(capsys.readouterr())
    assert Path("converted").exists() == bool(said)


def test_images_that_come_stacked_and_a_constant_need_no_hint(mx, capfd):
    parts = mx.sym.split(mx.sym.var("data"), 5)
    features = mx.sym.Convolution(parts[0] + parts[4], kernel=(1, 1), num_filter=1, name="c")
    scores = mx.sym.FullyConnected(features, num_hidden=2)
    symbol = mx.sym.broadcast_add(scores, mx.sym.arange(2))
    shapes = zip(symbol.list_arguments(), symbol.infer_shape(data=(2, 15, 9, 9))[0], strict=True)
    symbol.save("m-symbol.json")
    mx.nd.save("m-0000.params", {name: mx.nd.ones(s) for name, s in shapes if name != "data"})
    assert main(["convert", "m"]) == 0
    said = capfd.readouterr()
    assert "at 2x15x9x9" in said.out and not said.err


@pytest.mark.parametrize("kind", ["detector", "reader"])
def test_labels_and_states_need_no_hint(mx, capsys, kind):
    sym, data, label = mx.sym, mx.sym.var("data"), mx.sym.var("label")
    if kind == "detector":  # Its operators have no float64.
        features = sym.Convolution(data, kernel=(8, 8), stride=(8, 8), num_filter=2)
        scores, anchors = features.reshape((0, 2, -1)), sym.contrib.MultiBoxPrior(features)
        symbol = sym.Group([scores, sym.contrib.MultiBoxTarget(anchors, label, scores)[0]])
        given = {"data": (2, 3, 64, 64), "label": (2, 3, 5)}
    else:
        cell = mx.rnn.RNNCell(4)
        scores = cell.unroll(7, data, [sym.var("state")], merge_outputs=True)[0]
        symbol = sym.CTCLoss(scores.swapaxes(0, 1), label)
        given = {"data": (2, 7, 3), "state": (2, 4), "label": (2, 2)}
    shapes = zip(symbol.list_arguments(), symbol.infer_shape(**given)[0], strict=True)
    symbol.save("m-symbol.json")
    mx.nd.save(
        "m-0000.params", {n: mx.nd.random.normal(shape=s) for n, s in shapes if n not in given}
    )
    assert main(["convert", "m"]) == 0
    assert ", ".join("x".join(map(str, s)) for s in given.values()) in capsys.readouterr().out


def test_a_layer_with_two_names_keeps_its_weights(mx):
    from neutral_train_convert.conversion import convert_and_verify
    from neutral_train_convert.mxnet_graphs.tracing import export

    nn, x = mx.gluon.nn, np.ones((2, 3), "float32")

    class Net(nn.HybridBlock):
        def hybrid_forward(self, F, x):
            return self.again(F.tanh(self.first(x)))

    net = Net()
    net.first = nn.Dense(3)
    net.again = nn.Dense(3, params=net.first.params)
    net.initialize()
    model = convert_and_verify(*export(net, "net", [x.shape])).converted.model
    np.testing.assert_allclose(nt.predict(model, x), nt.predict(net, x), atol=1e-6)


@pytest.mark.parametrize("is_hybridized", [False, True])
@pytest.mark.parametrize("scope", ["pause", "predict_mode"])
def test_autograds_scopes_inside_a_block_keep_their_meaning(mx, scope, is_hybridized):
    import torch

    from neutral_train_convert.conversion import convert_and_verify
    from neutral_train_convert.mxnet_graphs.tracing import export

    nn, x = mx.gluon.nn, np.random.RandomState(0).randn(6, 3).astype("float32")

    class Net(nn.HybridBlock):
        def hybrid_forward(self, F, x):
            with getattr(mx.autograd, scope)():
                base = self.base(x)
            return self.head(base * x)

    net = Net()
    net.base, net.head = nn.HybridSequential(), nn.Dense(1)
    net.base.add(nn.Dense(3), *[] if is_hybridized else [nn.BatchNorm(), nn.Dropout(0.5)])
    net.initialize(mx.init.Normal(1))
    net.hybridize(is_hybridized)
    model = convert_and_verify(*export(net, "net", [x.shape])).converted.model
    ours, theirs = torch.tensor(x, requires_grad=True), mx.nd.array(x)
    theirs.attach_grad()
    with mx.autograd.record():
        expected = net(theirs).square()
    expected.backward()
    model(ours).square().sum().backward()
    if scope == "pause" or is_hybridized:  # MXNet's own backward pass ignores `predict_mode`.
        np.testing.assert_allclose(ours.grad, theirs.grad.asnumpy(), 1e-3, 1e-4)
    np.testing.assert_allclose(model(ours).square().detach(), expected.asnumpy(), 1e-3, 1e-4)


BLOCK = """
import random
import mxnet as mx
import numpy as np

class Dropped(mx.gluon.Parameter):
    def data(self, ctx=None):
        return mx.nd.Dropout(super().data(ctx), 0.5)

class Reverse(mx.autograd.Function):
    def forward(self, x):
        return x * 1

class Net(mx.gluon.HybridBlock):
    def __init__(self):
        super().__init__()
        self.dense, self.calls = mx.gluon.nn.Dense(6, in_units=4), 0
        self.seen = self.params.get("seen", shape=(1,), grad_req="null")
        self.initialize()
        self.hybridize()

    def hybrid_forward(self, F, x, seen):
        is_eager, y = F is mx.nd, F.Dropout(self.dense(x), 0.5)
        {}
        return F.broadcast_add(y, seen)
"""


@pytest.mark.parametrize(
    ("line", "said"),
    [
        ("self.width = 6 if is_eager else 0", ""),
        ("a, b = (F.random.normal(shape=(8, 6)) for _ in 'ab'); y = F.Dropout(y) * b + a", ""),
        ("self.dense.weight.__class__ = Dropped", "weight dropout"),
        ("y = y * (1.01 if is_eager and not mx.autograd.is_training() else 1)", "in evaluation"),
        ("y = -y if random.random() < 1e-9 else y", "draws random numbers in Python"),
        ("y = y.detach() if is_eager else y", "calls `detach` on arrays only"),
        ("y = y.detach() if is_eager else F.stop_gradient(y)", ""),
        ("y = Reverse()(y)", "Reverse is an autograd.Function"),
        ("y = y * np.random.rand()", "draws random numbers in Python"),
        ("self.calls += 1; y = y * float(self.calls < 1000)", "each call changes calls"),
        ("is_eager and self.seen.set_data(seen + 1e-6)", "writes to"),
    ],
)
def test_a_live_block_is_held_to_its_eager_self(mx, monkeypatch, capsys, line, said):
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    Path("live.py").write_text(BLOCK.format(line))
    try:
        assert main(["convert", "live.py:Net", "8x4"]) == bool(said) + ("Function" in said)
    finally:
        sys.modules.pop("live", None)
    output = capsys.readouterr()
    assert said in output.err and "Note" not in output.out
