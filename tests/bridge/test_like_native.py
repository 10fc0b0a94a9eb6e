"""A Gluon model that trains through PyTorch ends where it does on MXNet."""

import numpy as np
import pytest

import neutral_train as nt
from neutral_train.errors import UsageError
from support import differ, hook
from support.bridge import (
    assert_like_native,
    batches,
    mlp,
    randomised,
    trained,
    trainer_for,
    weights,
)

pytestmark = [pytest.mark.needs("torch", "mxnet"), pytest.mark.filterwarnings("ignore:Parameter")]


def residual():
    from mxnet.gluon import model_zoo, nn

    net, block = nn.HybridSequential(), model_zoo.vision.BasicBlockV1
    net.add(nn.Conv2D(4, 3), block(4, 1), block(6, 2, True), nn.GlobalAvgPool2D(), nn.Dense(3))
    return randomised(net, np.ones((2, 2, 8, 8))), batches((2, 8, 8)), "cross_entropy"


def lstm():
    from mxnet.gluon import nn, rnn

    net = nn.HybridSequential()
    net.add(nn.Embedding(7, 4), rnn.LSTM(5, 2, "NTC", bidirectional=True), nn.Dense(3))
    randomised(net, np.ones((2, 3)))
    net[0]._kwargs["dtype"] = "float64"
    return net, [(np.floor(abs(x) * 3).clip(0, 6), y) for x, y in batches((3,))], "cross_entropy"


def centernet():
    from neutral_train.recipes.centernet import build_loss, build_model

    nt.set_random_seed(0)
    net, random = build_model(["a", "b"], backend="mxnet"), np.random.RandomState(0)
    images = random.rand(2, 2, 3, 64, 64)
    nt.predict(net, images[0])
    net.cast("float64")
    heat = random.rand(2, 2, 16, 16).round(2) ** 8
    centres = heat.max(1, keepdims=True) == 1
    targets = heat, *random.rand(2, 2, 2, 16, 16), centres.astype("float64")
    return net, [(x, *targets) for x in images], build_loss(backend="mxnet")


@pytest.mark.parametrize(
    "build",
    [
        lambda: (mlp(), batches(), "cross_entropy"),
        residual,
        lstm,
        pytest.param(centernet, marks=[pytest.mark.slow, pytest.mark.timeout(1800)]),
    ],
    ids=["mlp", "residual", "lstm", "centernet"],
)
def test_fifty_updates_with_clipping_accumulation_and_ema(build):
    def run(backend):
        (net, data, loss), ema = build(), nt.EMAHook(0.9)
        options = {"max_iters": 100, "accumulate": 2, "clip_grad_norm": 0.5, "loss_fn": loss}
        spec = nt.optim.SGD(0.05 if isinstance(loss, str) else 1e-3, 0.9, weight_decay=1e-3)
        start, trainer = weights(net), trainer_for(net, backend, spec, data, [ema], **options)
        trainer.train()
        with ema.averaged():
            averages = {f"average of {name}": each for name, each in weights(net).items()}
        assert differ(start, weights(net))
        return weights(net) | averages

    assert_like_native(run)


@pytest.mark.parametrize(
    "optimizer",
    [
        ("sgd", {"learning_rate": 0.1, "wd": 0.01}),
        ("sgd", {"learning_rate": 0.1, "wd": 0.01, "momentum": 0.9, "clip_gradient": 0.05}),
        ("nag", {"learning_rate": 0.1, "wd": 0.05, "momentum": 0.9, "rescale_grad": 0.5}),
        ("adam", {"learning_rate": 0.01, "wd": 0.01, "epsilon": 1e-4}),
        ("adam", {"learning_rate": 0.01, "wd": 0.1, "clip_gradient": 0.05, "begin_num_update": 3}),
        nt.optim.SGD(0.1, 0.9, nesterov=True, weight_decay=0.01, groups={"4": {"lr_mult": 3}}),
        nt.optim.AdamW(0.01, eps=1e-5, weight_decay=0.1),
        nt.optim.RMSprop(0.001, eps=1e-5, momentum=0.5),
    ],
    ids=str,
)
def test_each_rule_with_multipliers_and_a_warmup_from_zero(optimizer):
    def run(backend):
        net = mlp()
        net[0].weight.lr_mult, net[1].gamma.wd_mult, net[4].bias.lr_mult = 0.5, 0, 0
        schedule = {"schedule": nt.schedules.Cosine(), "by_epoch": False, "warmup_t": 5}
        later = hook(after_iter=lambda t: t.cur_iter == 20 and setattr(net[4].bias, "lr_mult", 2))
        return trained(net, backend, optimizer, hooks=[later], max_iters=50, **schedule)

    assert_like_native(run)


def test_a_gluon_trainer_keeps_its_state_and_its_scheduler_from_run_to_run():
    import mxnet as mx

    def run(backend):
        net, scheduler = mlp(), mx.lr_scheduler.FactorScheduler(4, 0.5, base_lr=0.01)
        own = mx.gluon.Trainer(net.collect_params(), "adam", {"lr_scheduler": scheduler, "wd": 0.1})
        saving = hook(after_iter=lambda t: t.cur_iter == 4 and own.save_states("states"))
        for each, hooks in ((None, []), (backend, [saving]), (None, [])):
            trained(net, each, own, hooks=hooks)
        own.load_states("states")
        return trained(net, None, own)

    assert_like_native(run)


@pytest.mark.parametrize(
    ("optimizer", "words"), [("rmsprop", "not RMSProp"), ("sgd", "lazy_update=False")]
)
def test_a_rule_that_would_change_is_refused(optimizer, words):
    from mxnet.gluon import nn

    net = nn.Embedding(3, 3, sparse_grad=True)
    net.initialize()
    with pytest.raises(UsageError, match=words):
        trainer_for(net, "torch", (optimizer, {}))


@pytest.mark.parametrize("is_hybridized", [False, True])
def test_frozen_shared_and_unused_parameters_and_both_branches(is_hybridized):
    import mxnet as mx
    from mxnet.gluon import nn

    class Net(nn.HybridBlock):
        def __init__(self):
            super().__init__()
            self.base, self.norm, self.tied = mlp("float32"), nn.BatchNorm(), nn.Dense(3)
            self.again, self.unused = nn.Dense(3, params=self.tied.params), nn.Dense(2, in_units=2)

        def hybrid_forward(self, F, x):
            x = self.again(F.tanh(self.tied(self.norm(self.base(x)))))
            return x if mx.autograd.is_training() else F.softmax(x)

    def run(backend):
        net = Net()
        net.base.collect_params().setattr("grad_req", "null")
        randomised(net, np.ones((2, 4))).hybridize(is_hybridized)
        trainer = trainer_for(net, backend, data=[*batches(), *batches(count=1, size=1)])
        trainer.train()
        return weights(net) | {"prediction": nt.predict(net, np.ones((2, 4)))}

    assert assert_like_native(run)["prediction"].sum() == pytest.approx(2)


def test_nested_inputs_and_outputs_and_integers():
    from mxnet.gluon import nn

    class Net(nn.Block):
        def __init__(self):
            super().__init__()
            self.body = mlp()

        def forward(self, pair, counts, factor):
            halves = (counts / 2).astype("float64")  # MXNet rounds this down.
            return {"scores": [self.body(pair[0] * factor + pair[1] * halves)], "none": None}

    def run(backend):
        counts = np.arange(24, dtype="int32").reshape(6, 4) % 4
        data = [(([x, x[::-1]], counts, 0.5), y) for x, y in batches()]
        return trained(
            Net(), backend, data=data, loss_fn=lambda out, y: (out["scores"][0] ** 2).mean()
        )

    assert_like_native(run)


def test_deferred_weights_start_as_they_do_natively():
    from mxnet.gluon import nn

    def run(backend):
        net = nn.HybridSequential()
        net.add(nn.Dense(5), nn.BatchNorm(), nn.Dense(3))
        net.initialize()
        return trained(net, backend, seed=3, hooks=[nt.EMAHook(0.5)])

    assert_like_native(run, 1e-5)


@pytest.mark.parametrize("amp_dtype", ["bfloat16", "float16"])
def test_mixed_precision_leaves_the_heads_in_float32(amp_dtype):
    from mxnet.gluon import nn

    def run(**options):
        net = mlp("float32")
        net.add(nn.HybridLambda(lambda F, x: F.sigmoid(x + 12).clip(0, 1 - 1e-4)))
        net[4].bias.set_data(net[4].bias.data() * 0 + net[4].bias.data().ones_like())
        loss = lambda p, y: -(1 - p).log().mean()  # noqa: E731
        return trained(net, "torch", loss_fn=loss, **options)

    exact, mixed = run(), run(enable_amp=True, amp_dtype=amp_dtype)
    assert differ(exact, mixed)
    for name, values in exact.items():
        np.testing.assert_allclose(mixed[name], values, atol=0.05)


def test_compile(monkeypatch):
    import torch

    graphs, real = [], torch.compile

    def backend(graph, inputs):
        graphs.append(graph)
        return torch._dynamo.lookup_backend("aot_eager")(graph, inputs)

    monkeypatch.setattr(
        torch, "compile", lambda model: real(model, backend=backend, fullgraph=True)
    )
    assert_like_native(lambda backend: trained(mlp(), backend, compile=True))
    assert len(graphs) == 1


def test_numpy_mode(numpy_mode):
    import mxnet as mx

    def run(backend, loss):
        net = mx.gluon.nn.Sequential()
        net.add(mx.gluon.nn.Dense(5, "tanh"), mx.gluon.nn.BatchNorm(), mx.gluon.nn.Dense(3))
        net.initialize()
        return trained(net, backend, ("sgd", {"momentum": 0.9}), seed=1, loss_fn=loss)

    for loss in (mx.gluon.loss.SoftmaxCELoss(), lambda x, y: (x**2).mean() * float(y.max())):
        assert_like_native(lambda backend, loss=loss: run(backend, loss), 1e-5)


@pytest.mark.parametrize("is_hybridized", [False, True])
def test_a_layer_that_the_loss_ignores_decays_only_in_a_hybridized_block(mx, is_hybridized):
    class Net(mx.gluon.HybridBlock):
        def hybrid_forward(self, F, x):
            return self.main(x), self.side(x)

    def loss(outputs, labels):
        return mx.gluon.loss.SoftmaxCrossEntropyLoss()(outputs[0], labels)

    def run(backend):
        net = Net()
        net.main, net.side = mlp(), mlp() if is_hybridized else mlp()[0]
        net.hybridize(is_hybridized)
        return trained(net, backend, loss_fn=loss)

    found = assert_like_native(run)["side.0.weight" if is_hybridized else "side.weight"]
    assert (found != weights(mlp())["0.weight"]).any() == is_hybridized


def test_a_batch_norm_takes_each_forward_pass_in_the_order_of_the_calls(mx):
    """As with cuDNN. On a CPU, the order is whichever MXNet's backward pass happens to have."""
    norm = randomised(mx.gluon.nn.BatchNorm(), np.ones((2, 4)))
    [(x, _)] = data = batches(count=1)

    def step(net, batch):
        return (net(batch[0]) * net(batch[0] * 3 + 1)).mean()

    found = trained(norm, "torch", data=data, step_fn=step, max_iters=1)
    mean, variance = 0, 1
    for each in (x, x * 3 + 1):
        mean, variance = 0.9 * mean + 0.1 * each.mean(0), 0.9 * variance + 0.1 * each.var(0)
    np.testing.assert_allclose(found["running_mean"], mean, atol=1e-7)
    np.testing.assert_allclose(found["running_var"], variance, atol=1e-6)
