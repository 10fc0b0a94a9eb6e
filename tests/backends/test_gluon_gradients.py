"""The Trainer follows the derivative of what a Gluon net computes, however the net is run."""

import itertools
import json

import numpy as np
import pytest

import neutral_train as nt
from neutral_train.errors import UsageError
from support import assert_close, assert_same_bits, kit_for, stop_after

pytestmark = pytest.mark.needs("mxnet")

WAYS = ["eager", "traced before", "compile", "imported", "imported in a compiled net"]


@pytest.fixture
def mx():
    kit_for("mxnet")
    import mxnet

    return mxnet


def build(mx, expression, shapes, dtype="float32"):
    """A block that computes `expression` from its input x and its weights w and v."""

    class Net(mx.gluon.HybridBlock):
        def __init__(self):
            super().__init__(prefix="net_")
            generator = np.random.RandomState(0)
            for name, shape in zip("wv", shapes, strict=False):
                parameter = self.params.get(name, shape=shape, dtype=dtype)
                parameter.initialize()
                # Evenly spaced, so that no value is near another or near a kink at zero.
                size = np.prod(shape)
                values = (generator.permutation(size) - size // 2 + 0.5) * 3 / size
                nt.set_value(parameter, values.reshape(shape))
                setattr(self, name, parameter)

        def hybrid_forward(self, F, x, **weights):
            label = F.zeros((shapes[0][0],), dtype=dtype)
            return eval(expression, {**vars(F), "x": x, "label": label, **weights})

    return Net()


def run_as(mx, way, net, x):
    """Return the model and the Trainer's options."""
    if way.startswith("imported"):
        data = mx.sym.var("data", dtype=x.dtype)
        net = mx.gluon.SymbolBlock(net(data), data, net.collect_params())
    if way == "imported in a compiled net":
        net, inner = mx.gluon.nn.HybridSequential(), net
        net.add(inner)
    if way == "traced before":
        net.hybridize()
        with mx.autograd.record():
            net(x)
    return net, {"compile": "compile" in way}


def train(net, batches, optimizer=None, kind=nt.Trainer, hooks=(), **options):
    options = {"max_epochs": 1, "loss_fn": "mse", "checkpoint_period": 0, **options}
    trainer = kind(net, optimizer or nt.optim.SGD(1.0), None, batches, **options)
    trainer.register_hooks(hooks)
    trainer.train(auto_resume="work_dir" in options)
    return trainer


def weights(net):
    return {name: p.data().asnumpy() for name, p in net.collect_params().items()}


def step_of(net, action):
    before = weights(net)
    action()
    return {name: before[name] - after for name, after in weights(net).items()}


def central_differences(net, loss, step=2e-3):
    slopes = {}
    for name, start in weights(net).items():
        parameter, slopes[name] = net.collect_params()[name], np.zeros(start.shape)
        for index, sign in itertools.product(np.ndindex(start.shape), (1, -1)):
            moved = start.copy()
            moved[index] += sign * step
            parameter.set_data(moved)
            slopes[name][index] += sign * loss() / (2 * step)
        parameter.set_data(start)
    return slopes


def problem(mx, expression, shapes, dtype="float32"):
    """Return a net, a batch, the net's output, and the gradient of the mean squared error."""
    net, x = build(mx, expression, shapes, dtype), mx.nd.ones(shapes[0], dtype=dtype)
    output = net(x).asnumpy()
    target = np.random.RandomState(1).randn(*output.shape)
    slopes = central_differences(net, lambda: ((net(x).asnumpy() - target) ** 2).mean())
    return net, (x, target), output, slopes


def average(kernel, stride, more=""):
    return (
        f"Pooling(x * w, kernel={kernel}, stride={stride}, pool_type='avg', "
        f"pooling_convention='full'{more})"
    )


DECONVOLUTION = "Deconvolution(x * w, {}, kernel=(2, 2), num_filter=2, no_bias=True)"
ROWS, CUBE = [(3, 4)], [(3, 2, 2)]
CASES = {
    "prelu": ("2 * LeakyReLU(x * w, v, act_type='prelu')", [(3, 4), (4,)]),
    "prelu, one slope": ("2 * LeakyReLU(x * w, v, act_type='prelu')", [(2, 2, 3), (1,)]),
    "selu": ("LeakyReLU(x * w, act_type='selu')", ROWS),
    "negative slope": ("LeakyReLU(x * w, slope=-0.5)", ROWS, "float64"),
    "negative elu": ("LeakyReLU(x * w, act_type='elu', slope=-0.5)", ROWS, "float64"),
    "average 1d": (average((3,), (2,)), [(2, 2, 6)]),
    "average 2d": (average((3, 3), (2, 2)), [(1, 1, 6, 6)]),
    "average 3d": (average((2, 2, 2), (2, 2, 2)), [(1, 1, 3, 3, 3)]),
    "average, no padding": (average((3, 3), (2, 2), ", count_include_pad=False"), [(1, 1, 6, 6)]),
    "average, padded": (average((3,), (2,), ", pad=(1,), count_include_pad=False"), [(2, 2, 6)]),
    "tied max": ("max(repeat(x * w, 3, axis=1), axis=1)", ROWS),
    "tied min": ("tile(x * w, (2, 1)).min(axis=1, exclude=True, keepdims=True)", ROWS),
    "tied max of all": ("concat(x * w, w).max()", ROWS),
    "last": ("SequenceLast(x * w)", CUBE),
    "last of rows": ("SequenceLast(x * w, axis=1)", ROWS),
    "last by length": ("SequenceLast(x * w, label + 2, use_sequence_length=True, axis=1)", CUBE),
    "computed weight": (DECONVOLUTION.format("2 * v"), [(1, 2, 2, 2), (2, 2, 2, 2)]),
    "softmax activation": ("SoftmaxActivation(x * w)", CUBE),
    "variance": ("moments(x * w, axes=(1,))[1]", ROWS),
    "mean": ("moments(x * w, axes=(0, 1), keepdims=True)[0]", ROWS),
    "SoftmaxOutput": ("SoftmaxOutput(x * w, label)", ROWS),
    "SoftmaxOutput, flat": ("SoftmaxOutput(x * w, x)", CUBE),
    "SoftmaxOutput, channels": ("SoftmaxOutput(x * w, x, multi_output=True)", CUBE),
    "SoftmaxOutput, last axis": ("SoftmaxOutput(x * w, x, preserve_shape=True)", CUBE),
    "LinearRegressionOutput": ("LinearRegressionOutput(x * w, x)", ROWS),
    "MAERegressionOutput": ("MAERegressionOutput(x * w, x)", ROWS),
    "LogisticRegressionOutput": ("LogisticRegressionOutput(x * w, x)", ROWS),
    "SVMOutput": ("SVMOutput(x * w, label)", ROWS),
    "MakeLoss": ("MakeLoss(x * w, grad_scale=3)", ROWS),
    "make_loss": ("make_loss(x * w)", ROWS),
}


@pytest.mark.parametrize("case", CASES)
def test_the_step_is_the_slope_and_the_output_is_the_same(mx, case):
    _, (x, target), output, slopes = problem(mx, *CASES[case])

    def loss_fn(seen, target):
        np.testing.assert_allclose(seen.asnumpy(), output, rtol=1e-6, atol=1e-6)
        return (seen - target).square().mean()

    for way in WAYS:
        net = build(mx, *CASES[case])
        start = weights(net)
        model, options = run_as(mx, way, net, x)
        train(model, [(x, target)], loss_fn=loss_fn, **options)
        assert_close({name: start[name] - end for name, end in weights(net).items()}, slopes, 2e-3)


@pytest.mark.parametrize("case", ["prelu", "selu", "tied max", "computed weight", "SoftmaxOutput"])
@pytest.mark.parametrize("amp", [False, True])
def test_with_a_native_optimizer_accumulation_and_a_loss_scale(mx, case, amp):
    net, batch, _, slopes = problem(mx, *CASES[case])
    optimizer = mx.gluon.Trainer(net.collect_params(), "sgd", {"learning_rate": 64.0})
    options = {"enable_amp": True, "amp_dtype": "float16"} if amp else {}
    options["loss_fn"] = lambda output, target: (output - target).square().mean() / 64
    step = step_of(
        net, lambda: train(net, [batch] * 2, optimizer, accumulate=2, compile=True, **options)
    )
    assert_close(step, slopes, 5e-3)


@pytest.mark.parametrize("way", ["eager", "traced before"])
def test_an_operator_in_the_loss(mx, way):
    _, (x, target), _, slopes = problem(mx, *CASES["selu"])
    plain, selu = build(mx, "x * w", ROWS), run_as(mx, way, mx.gluon.nn.SELU(), x)[0]

    def loss_fn(output, target):
        return (selu(output) - target).square().mean()

    assert_close(step_of(plain, lambda: train(plain, [(x, target)], loss_fn=loss_fn)), slopes, 2e-3)


def test_a_net_that_was_traced_before_the_backend_was_loaded(mx, monkeypatch):
    net, batch, _, slopes = problem(mx, *CASES["selu"])
    with monkeypatch.context() as patch:
        patch.setattr(mx.nd, "CachedOp", mx.nd._internal.CachedOp)
        run_as(mx, "traced before", net, batch[0])
    model = kit_for("mxnet").module(lambda _, x: net(x), unused=kit_for("mxnet").linear(1, 1))
    optimizer = mx.gluon.Trainer(
        [*net.collect_params().values(), model.unused.bias], "sgd", {"learning_rate": 1.0}
    )
    assert_close(step_of(net, lambda: train(model, [batch], optimizer)), slopes, 2e-3)


@pytest.mark.parametrize("compile", [False, True])
def test_a_step_of_ones_own(mx, compile):
    class Own(nt.Trainer):
        def train_one_iter(self):
            x, target = self.next_batch()
            with mx.autograd.record():
                loss = (self.model(x) - target).square().mean()
            loss.backward()
            self.optimizer.step(1)

    net, batch, _, slopes = problem(mx, *CASES["selu"])
    assert_close(step_of(net, lambda: train(net, [batch], kind=Own, compile=compile)), slopes, 2e-3)


@pytest.mark.parametrize(
    ("expression", "shapes"),
    [
        (
            "contrib.foreach(lambda row, s: (LeakyReLU(row, act_type='selu'), s), x * w, [])[0]",
            ROWS,
        ),
        (f"{DECONVOLUTION.format('v')} + {DECONVOLUTION.format('v')}", CASES["computed weight"][1]),
    ],
    ids=["in a loop", "a deconvolution's weight used twice"],
)
def test_within_one_graph(mx, expression, shapes):
    net, batch, _, slopes = problem(mx, expression, shapes)
    assert_close(step_of(net, lambda: train(net, [batch], compile=True)), slopes, 2e-3)


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("rank", [1, 3])
def test_batch_norm_between_convolutions_of_one_or_three_dimensions(mx, way, rank):
    nn = mx.gluon.nn

    def step(dtype, way):
        net = nn.HybridSequential(prefix="net_")
        with net.name_scope():
            for kind in (f"Conv{rank}D", "Conv1DTranspose" if rank == 1 else "Conv3D"):
                layer = getattr(nn, kind)(16, 3, padding=1, use_bias=False)
                net.add(layer, nn.BatchNorm(), nn.Activation("tanh"))
            net.add(getattr(nn, f"AvgPool{rank}D")(2), nn.Dense(1))
        net.cast(dtype)
        net.initialize()
        random = np.random.RandomState(0)
        net(x := mx.nd.array(random.randn(2, 16, *[4] * rank), dtype=dtype))
        for parameter in net.collect_params(".*weight").values():
            nt.set_value(parameter, random.randn(*parameter.shape) / 20)
        model, options = run_as(mx, "eager" if way == "traced before" else way, net, x)
        model.hybridize(way == "traced before")
        return step_of(net, lambda: train(model, [(x, np.ones((2, 1)))], **options))

    # oneDNN has no float64 kernels, so those are MXNet's own.
    assert_close(step("float32", way), step("float64", "eager"), 2e-3)


@pytest.mark.parametrize("groups", [1, 2, 16])
@pytest.mark.parametrize("kind", ["Conv1D", "Conv2D", "Conv3D", "Conv3DTranspose"])
def test_weights_load_into_a_convolution_that_has_predicted(mx, kind, groups):
    used, other = (getattr(mx.gluon.nn, kind)(16, 3, groups=groups, in_channels=16) for _ in "ab")
    x = np.random.rand(2, 16, *[4] * int(kind[4]))
    for layer in (used, other):
        layer.initialize()
    expected = nt.predict(other, x)
    assert not np.allclose(nt.predict(used, x), expected)
    nt.load_weights(used, {"weight": other.weight.data().asnumpy(), "bias": np.zeros(16)})
    np.testing.assert_array_equal(nt.predict(used, x), expected)
    nt.set_value(used.weight, 0)
    assert not nt.predict(used, x).any()


def test_an_infinite_or_whole_maximum_keeps_its_value(mx):
    def loss_fn(output, _):
        rows = mx.nd.array([[-np.inf, -np.inf], [np.inf, 0]])
        assert rows.max(axis=1).asnumpy().tolist() == [-np.inf, np.inf]
        assert mx.nd.ones(256, dtype="uint8").max(out=mx.nd.zeros(1, dtype="uint8")) == 1
        assert rows.min(axis=1, out=(given := mx.nd.zeros(2))) is given
        assert given.asnumpy().tolist() == [-np.inf, 0]
        return output.mean()

    train(build(mx, "x * w", ROWS), [(np.ones((3, 4)), 0)], loss_fn=loss_fn)


def test_the_net_stays_the_users_own(mx):
    def exported():
        net.export("net")
        with open("net-symbol.json") as file:
            return [node["op"] for node in json.load(file)["nodes"] if node["op"] != "null"]

    def plain_gradient():
        with mx.autograd.record():
            output = net(x)
        output.backward()
        return net.w.grad().asnumpy()

    expression = "LeakyReLU(FullyConnected(x, w, num_hidden=3, no_bias=True), act_type='selu')"
    net, x = build(mx, expression, ROWS), mx.nd.ones((3, 4))
    net.hybridize()
    before = plain_gradient()
    train(net, [(x, np.ones((3, 3)))], nt.optim.SGD(0), enable_amp=True)
    assert exported() == ["FullyConnected", "LeakyReLU"]
    np.testing.assert_array_equal(plain_gradient(), before)


@pytest.mark.parametrize("compile", [False, True])
def test_dropout_and_untied_maxima_keep_a_plain_loops_bits(mx, compile):
    x, target = mx.nd.ones((3, 4)), mx.nd.ones(3)
    ours, plain = (build(mx, "Dropout(x * w, p=0.25).max(axis=1) * 3", ROWS) for _ in range(2))
    plain.hybridize(compile)
    mx.random.seed(3)
    with mx.autograd.record():
        loss = (plain(x) - target).square().mean()
    loss.backward()
    expected = (plain.w.data() - plain.w.grad()).asnumpy()
    mx.random.seed(3)
    train(ours, [(x, target)], compile=compile)
    np.testing.assert_array_equal(ours.w.data().asnumpy(), expected)


@pytest.mark.parametrize("way", ["eager", "compile", "imported"])
def test_dropout_does_not_go_through_cudnn(mx, way):
    def loss_fn(output, _):
        nodes = json.loads(mx.autograd.get_symbol(output).tojson())["nodes"]
        seen.extend(node["attrs"]["cudnn_off"] for node in nodes if node["op"] == "Dropout")
        return output.mean()

    x, seen = mx.nd.ones((3, 4)), []
    net, _ = run_as(mx, way, build(mx, "Dropout(x * w, cudnn_off=False)", ROWS), x)
    net.hybridize(way != "eager")  # A graph this small is recorded node by node.
    train(net, [(x, 0)], loss_fn=loss_fn)
    assert seen == ["True"]


def recurrent(mx, kind, dtype, **options):
    layer = getattr(mx.gluon.rnn, kind)(4, 3, input_size=2, dtype=dtype, prefix="", **options)
    layer.initialize()
    generator = np.random.RandomState(0)
    for parameter in layer.collect_params().values():
        nt.set_value(parameter, generator.randn(*parameter.shape) / 2)
    net = mx.gluon.nn.HybridSequential()
    net.add(layer)
    return net


@pytest.mark.needs("torch", "mxnet")
@pytest.mark.parametrize("kind", ["LSTM", "GRU", "RNN"])
@pytest.mark.parametrize("bidirectional", [False, True])
@pytest.mark.parametrize(
    ("dtype", "dropout"), [("float64", 0), ("float32", 0), ("float32", 1e-9)], ids=str
)
def test_a_recurrent_stack_against_pytorch(mx, kind, bidirectional, dtype, dropout):
    import torch

    def in_pytorch(name):
        layer, kind, role = name.split("_")
        return f"{role}_{kind[0]}h_l{layer[1]}" + "_reverse" * (layer[0] == "r")

    x = np.random.RandomState(1).randn(5, 3, 2)
    more = {"nonlinearity": "relu"} if kind == "RNN" else {}
    theirs = getattr(torch.nn, kind)(2, 4, 3, bidirectional=bidirectional, **more).double()
    start = weights(recurrent(mx, kind, dtype, bidirectional=bidirectional))
    theirs.load_state_dict({in_pytorch(name): torch.tensor(w) for name, w in start.items()})
    output = theirs(torch.tensor(x))[0]
    output.square().mean().backward()
    expected = {name: theirs.get_parameter(in_pytorch(name)).grad.numpy() for name in start}
    for way in ("eager", "compile", "imported"):
        net = recurrent(mx, kind, dtype, bidirectional=bidirectional, dropout=dropout)
        model, options = run_as(mx, way, net, mx.nd.array(x, dtype=dtype))
        train(model, [(x, np.zeros(output.shape))], **options)
        step = {name: start[name] - end for name, end in weights(net).items()}
        assert_close(step, expected, 1e-6 if dtype == "float64" else 1e-3)


@pytest.mark.parametrize("kind", ["LSTM", "GRU"])
@pytest.mark.parametrize("compile", [False, True])
def test_a_split_stack_takes_and_gives_each_layers_states(mx, kind, compile):
    layer = recurrent(mx, kind, "float64", bidirectional=True)[0]
    x = mx.nd.random.normal(shape=(5, 3, 2), dtype="float64")
    states = layer.begin_state(3, mx.nd.random.normal, dtype="float64")
    expected = [each.asnumpy() for each in layer(x, states)[1]]

    def loss_fn(output, _):
        np.testing.assert_allclose([each.asnumpy() for each in output[1]], expected, atol=1e-12)
        return output[1][0].mean()

    model = kit_for("mxnet").module(lambda self, x: self.layer(x, states), layer=layer)
    train(model, [(x, 0)], loss_fn=loss_fn, compile=compile)


@pytest.mark.parametrize("kind", ["LSTM", "GRU"])
@pytest.mark.parametrize("compile", [False, True])
def test_dropout_inside_a_stack_is_applied_and_resumes_exactly(mx, kind, compile):
    def run(work_dir, dropout=0.5, hooks=()):
        net = recurrent(mx, kind, "float32", dropout=dropout)
        options = {"seed": 1, "compile": compile, "work_dir": work_dir, "checkpoint_period": 1}
        train(net, [batch] * 4, nt.optim.SGD(0.1), hooks=hooks, **options)
        return net

    batch = np.random.RandomState(1).randn(5, 3, 2), np.ones((5, 3, 4))
    whole = run("whole")
    run("parts", hooks=[stop_after(1)])
    assert_same_bits(weights(run("parts")), weights(whole))
    without = weights(run("without", dropout=0))
    assert np.abs(without["l0_i2h_weight"] - weights(whole)["l0_i2h_weight"]).max() > 1e-3
    np.testing.assert_array_equal(nt.predict(whole, batch[0]), nt.predict(whole, batch[0]))


def module_net(mx, head):
    data = mx.sym.var("data")
    dense = mx.sym.FullyConnected(data, num_hidden=2, name="fc")
    net = mx.gluon.SymbolBlock(getattr(mx.sym, head)(dense, name="head"), data)
    net.initialize()
    return net


def test_a_heads_label_does_not_fix_the_batch_size(mx):
    x = np.random.RandomState(0).randn(23, 4)
    net, y = module_net(mx, "SoftmaxOutput"), (x[:, 0] > 0).astype(int)
    batches = [(x[:16], y[:16]), (x[16:], y[16:])]
    options = {"loss_fn": lambda p, y: -mx.nd.pick(p, y, axis=1).log().mean(), "max_epochs": 20}
    train(net, batches, **options)
    assert nt.evaluate(net, [(x, y)], "accuracy")["accuracy"] == 1


@pytest.mark.parametrize(
    ("head", "loss", "target"),
    [
        ("SoftmaxOutput", "cross_entropy", [0, 1, 0]),
        ("SoftmaxOutput", "cross_entropy", [0, -100, 0]),
        ("SoftmaxOutput", "SoftmaxCrossEntropyLoss", [0, 1, 0]),
        ("LogisticRegressionOutput", "bce_with_logits", np.ones((3, 2))),
        ("LogisticRegressionOutput", "SigmoidBCELoss", np.ones((3, 2))),
    ],
)
def test_a_loss_for_logits_refuses_a_heads_probabilities(mx, head, loss, target):
    if loss[0].isupper():
        loss = getattr(mx.gluon.loss, loss)()
        loss.hybridize()
    net, batches = module_net(mx, head), [(np.ones((3, 4)), np.array(target))]
    with pytest.raises(UsageError, match=rf"head \({head}\) gives probabilities"):
        train(net, batches, loss_fn=loss)
    with pytest.raises(UsageError, match="gives probabilities"):
        nt.evaluate(net, batches, {"loss": loss})


@pytest.mark.parametrize("way", ["eager", "compile"])
@pytest.mark.parametrize("reduced", ["", ".sum() / 2"])
def test_a_prediction_is_refused_as_the_loss(mx, way, reduced):
    net = build(mx, "LinearRegressionOutput(x * w, x)" + reduced, [(3, 1)])
    start = weights(net)
    with pytest.raises(UsageError, match=r"net\w* \(LinearRegressionOutput\) returns"):
        train(net, [np.ones((3, 1))], loss_fn=None, compile=way == "compile")
    assert_same_bits(weights(net), start)


def test_a_penalty_that_is_only_in_the_gradient_is_refused(mx):
    with pytest.raises(UsageError, match=r"head \(IdentityAttachKLSparseReg\) adds a penalty"):
        train(module_net(mx, "IdentityAttachKLSparseReg"), [(np.ones((3, 4)), np.ones((3, 2)))])


def test_a_head_inside_a_loop_is_refused(mx):
    body = "lambda row, s: (LinearRegressionOutput(row, x[0] * 1), s)"
    net = build(mx, f"contrib.foreach({body}, x * w, [], name='rows')[0]", ROWS)
    with pytest.raises(UsageError, match=r"foreach.* holds a loss head"):
        train(net, [(np.ones((3, 4)),) * 2], compile=True)
