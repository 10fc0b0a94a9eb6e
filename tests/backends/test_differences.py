"""Each row of docs/differences.md, measured."""

import numpy as np
import pytest

import neutral_train as nt
from support import assert_close, kit_for

pytestmark = pytest.mark.needs("torch", "mxnet")


@pytest.fixture
def both():
    return kit_for("torch"), kit_for("mxnet")


@pytest.fixture
def torch(both):
    import torch

    return torch


@pytest.fixture
def mx(both):
    import mxnet

    return mxnet


def train(kit, model, optimizer, batches=None, **options):
    options = {"max_epochs": 1, "loss_fn": "mse", **options}
    trainer = nt.Trainer(model, optimizer, None, batches or kit.batches(), **options)
    trainer.train(auto_resume=False)
    return kit.weights(model)


def test_running_variance(both):
    x = both[0].data(8)[0]
    unbiased, biased = (
        train(kit, kit.batch_norm(4), nt.optim.SGD(0), [(x, x)])["running_var"] for kit in both
    )
    np.testing.assert_allclose(unbiased, 0.9 + 0.1 * x.var(0, ddof=1), rtol=1e-6)
    np.testing.assert_allclose(biased, 0.9 + 0.1 * x.var(0), rtol=1e-6)


def test_momentum_of_batch_norm(both, torch, mx):
    layers = torch.nn.BatchNorm1d(1, momentum=0.25), mx.gluon.nn.BatchNorm(momentum=0.25)
    layers[1].initialize()
    batches = [(np.ones((2, 1)),) * 2]
    ends = [
        train(k, layer, nt.optim.SGD(0), batches) for k, layer in zip(both, layers, strict=True)
    ]
    assert [weights["running_mean"].item() for weights in ends] == [0.25, 0.75]


def test_one_value_per_channel(both):
    batches = [(np.ones((1, 4)),) * 2]
    with pytest.raises(ValueError, match="more than 1 value per channel"):
        train(both[0], both[0].batch_norm(4), nt.optim.SGD(0), batches)
    assert train(both[1], both[1].batch_norm(4), nt.optim.SGD(0), batches)["running_mean"].all()


def test_native_momentum(both):
    def gap(**options):
        models = [kit.mlp() for kit in both]
        first, second = (
            train(kit, model, kit.native_sgd(model, 0.1, 0.9), max_epochs=3, **options)["0.weight"]
            for kit, model in zip(both, models, strict=True)
        )
        return np.abs(first - second).max()

    assert gap() < 1e-6
    assert gap(warmup_t=6) > 1e-2


def test_native_adam(both):
    steps = []
    for kit in both:
        layer = kit.linear(4, 1)
        nt.set_value(layer.bias, 0)
        options = {"loss_fn": lambda output, _: output * 1e-8}
        steps.append(
            -train(kit, layer, kit.native_adam(layer, 1.0), kit.batches(1), **options)["bias"]
        )
    np.testing.assert_allclose(np.ravel(steps), [1 / 2, 1 / (1 + 1000**0.5)], rtol=1e-3)


def test_unused_output(both, mx):
    class TwoHeads(mx.gluon.HybridBlock):
        def __init__(self):
            super().__init__()
            self.used, self.idle = both[1].linear(4, 2), both[1].linear(4, 2)

        def hybrid_forward(self, F, x):
            return self.used(x), F.tanh(self.idle(x))

    heads = {"used": both[0].linear(4, 2), "idle": both[0].linear(4, 2)}
    hybridized = TwoHeads()
    hybridized.hybridize()
    in_torch = both[0].module(lambda self, x: (self.used(x), self.idle(x)), **heads)
    options = {"loss_fn": lambda outputs, y: ((outputs[0] - y) ** 2).mean()}
    start = both[0].weights(in_torch)["idle.weight"]
    shrunk = [
        (
            train(kit, model, nt.optim.SGD(0.5, weight_decay=1), **options)["idle.weight"] / start
        ).mean()
        for kit, model in [(both[0], in_torch), (both[1], TwoHeads()), (both[1], hybridized)]
    ]
    assert shrunk == [1, 1, 0.125]


def test_mixed_precision_between_layers(both):
    outputs = []

    def keep(output, target):
        outputs.append(kit.numpy(output))
        return output.mean()

    for kit in both:
        model = kit.sequential(kit.linear(4, 2), kit.tanh())
        train(kit, model, nt.optim.SGD(0), kit.batches(1), loss_fn=keep, enable_amp=True)
    assert [bool((output.view("uint32") & 0xFFFF).any()) for output in outputs] == [False, True]
    assert_close({"output": outputs[0]}, {"output": outputs[1]}, 0.02)


def test_random_numbers(both):
    nt.set_random_seed(0)
    assert abs(both[0].uniform() - both[1].uniform()) > 1e-3


def test_default_initialisation(torch, mx):
    layer = mx.gluon.nn.Dense(100, in_units=10_000)
    layer.initialize()
    assert torch.nn.Linear(10_000, 100).weight.abs().max().item() == pytest.approx(0.01, rel=0.01)
    assert layer.weight.data().abs().max().asscalar() == pytest.approx(0.07, rel=0.01)
    assert not layer.bias.data().asnumpy().any()


def test_dense_flattens(both):
    x = np.ones((2, 3, 4), "float32")
    assert [tuple(kit.deferred_linear(5)(kit.array(x)).shape) for kit in both] == [
        (2, 3, 5),
        (2, 5),
    ]


def test_relu_of_nan(both):
    x = np.full((1, 1), np.nan, "float32")
    np.testing.assert_equal(
        [kit.numpy(kit.relu()(kit.array(x))).item() for kit in both], [np.nan, 0]
    )


def test_l2_loss(torch, mx):
    assert torch.nn.MSELoss()(torch.ones(1, 1), torch.zeros(1, 1)).item() == 1
    assert mx.gluon.loss.L2Loss()(mx.nd.ones((1, 1)), mx.nd.zeros((1, 1))).asscalar() == 0.5


def test_indices_out_of_range(torch, mx):
    with pytest.raises(IndexError):
        torch.nn.Embedding(3, 1)(torch.tensor([7]))
    table = mx.nd.array([[10], [11], [12]])
    assert mx.nd.Embedding(mx.nd.array([7]), table, 3, 1).asscalar() == 12
    loss, logits = mx.gluon.loss.SoftmaxCrossEntropyLoss(), mx.nd.array([[1, 2]])
    assert loss(logits, mx.nd.array([-100])).asscalar() == loss(logits, mx.nd.array([0])).asscalar()


def test_ceil_mode(torch, mx):
    assert torch.nn.MaxPool2d(2, 2, 1, ceil_mode=True)(torch.ones(1, 1, 5, 5)).shape[-1] == 3
    assert mx.gluon.nn.MaxPool2D(2, 2, 1, ceil_mode=True)(mx.nd.ones((1, 1, 5, 5))).shape[-1] == 4


def test_group_norm(torch, mx):
    layer = mx.gluon.nn.GroupNorm(2)
    layer.initialize()
    layer(mx.nd.ones((1, 6, 2, 2)))
    assert (torch.nn.GroupNorm(2, 6).weight.shape, layer.gamma.shape) == ((6,), (2,))


def test_bilinear_corners(torch, mx):
    row = np.array([[[[0, 3]]]], "float32")
    theirs = torch.nn.functional.interpolate(torch.tensor(row), (1, 4), mode="bilinear")
    ours = mx.nd.contrib.BilinearResize2D(mx.nd.array(row), height=1, width=4)
    assert theirs.flatten().tolist() == [0, 0.75, 2.25, 3]
    assert ours.asnumpy().ravel() == pytest.approx([0, 1, 2, 3])


def test_ties_in_max(both, torch, mx):
    first, second = torch.ones(2, requires_grad=True), mx.nd.ones(2)
    second.attach_grad()
    both[0].backward(first.amax)
    both[1].backward(second.max)
    assert (first.grad.tolist(), second.grad.asnumpy().tolist()) == ([0.5, 0.5], [1, 1])


def test_dropout_inside_an_lstm(torch, mx):
    theirs, ours = torch.nn.LSTM(4, 16, 2, dropout=0.5), mx.gluon.rnn.LSTM(16, 2, dropout=0.5)
    ours.initialize()
    assert not torch.equal(theirs(torch.ones(3, 2, 4))[0], theirs(torch.ones(3, 2, 4))[0])
    with mx.autograd.record():
        np.testing.assert_array_equal(*(ours(mx.nd.ones((3, 2, 4))).asnumpy() for _ in range(2)))


def test_selu_gradient(mx, torch):
    ours, theirs = mx.nd.array([-1.0]), torch.tensor([-1.0], requires_grad=True)
    ours.attach_grad()
    with mx.autograd.record():
        output = mx.gluon.nn.SELU()(ours)
    output.backward()
    torch.selu(theirs).backward()
    assert ours.grad.asscalar() / theirs.grad.item() == pytest.approx(0.91, abs=0.005)


@pytest.mark.parametrize("kind", ["GRU", "LSTM"])
def test_stacked_recurrent_layers(mx, kind):
    def gradient(dtype, attached):
        layer = getattr(mx.gluon.rnn, kind)(4, 2, input_size=8, dtype=dtype)
        layer.initialize()
        generator = np.random.RandomState(0)
        for parameter in layer.collect_params().values():
            nt.set_value(parameter, generator.randn(*parameter.shape) / 3)
        inputs = mx.nd.array(generator.randn(5, 4, 8), dtype=dtype)
        if attached:
            inputs.attach_grad()
        with mx.autograd.record():
            total = layer(inputs).sum()
        total.backward()
        return layer.l0_i2h_bias.grad().asnumpy()

    # The wrong one first: it reads memory that a right one would have left filled in.
    wrong, right = gradient("float64", False), gradient("float32", False)
    assert np.allclose(gradient("float64", True), right, atol=1e-4)
    assert not np.allclose(wrong, right, atol=1e-2)


def test_gradient_of_an_overhanging_average(both):
    from mxnet import autograd, nd

    totals = {}
    for dtype in ("float32", "float64"):
        x = nd.ones((1, 1, 6, 6), dtype=dtype)
        x.attach_grad()
        with autograd.record():
            y = nd.Pooling(x, (3, 3), "avg", stride=(2, 2), pooling_convention="full")
        y.backward()
        totals[dtype] = x.grad.sum().asscalar() / y.sum().asscalar()  # 1 for any linear map.
    assert totals["float64"] == pytest.approx(1) and totals["float32"] < 0.9


def test_prelu_gradient(both):
    import mxnet as mx

    net = mx.gluon.nn.HybridSequential()
    net.add(mx.gluon.nn.Dense(4), mx.gluon.nn.PReLU(), mx.gluon.nn.Dense(2))
    net.initialize(mx.init.Constant(-1))
    gradients = []
    for hybridized in (False, True):
        net.hybridize(hybridized)
        with mx.autograd.record():
            output = net(mx.nd.ones((2, 4)))
        output.backward()
        gradients.append(net[1].alpha.grad().asscalar())
    assert gradients[0] and gradients[1] == pytest.approx(0.25 * gradients[0])
