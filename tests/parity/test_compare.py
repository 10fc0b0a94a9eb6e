import numpy as np
import pytest

import neutral_train as nt
from support import assert_same_bits, kit_for, twins
from support.twins import cnn, decoder, lstm, mlp, transformer


@pytest.mark.parametrize("family", [mlp, cnn, lstm, transformer], ids=lambda f: f.__name__)
def test_faithful_twins_raise_no_alarm_over_20_seeds(sides, family):
    for seed in range(sides.a == "torch", 20, 2):  # Half of them in each direction.
        nt.set_random_seed(seed)
        report = nt.parity.compare(*sides.twins(family, seed=seed), steps=2)
        assert report.ok, f"seed {seed}\n{report}"
        assert report.passed == ["structure", "settings", "forward", "gradients", "updates"]
        assert (
            max(each.tolerance for each in report.measurements if "weights" in each.series) < 1e-4
        )


OUTPUT = "(output)"
MISTAKES = [
    (cnn, "epsilon", "settings", "norm1", "epsilon is 1e-05 in a, and 0.001 in b"),
    (cnn, "momentum", "settings", "norm2", "momentum"),
    (cnn, "padding", "forward", "stem", "padding is (1, 1) in a, and (0, 0) in b"),
    (cnn, "dilation", "forward", "conv2", "dilation is (1, 1) in a, and (2, 2) in b"),
    (cnn, "average padding", "forward", "average", "counts the padding"),
    (
        cnn,
        "corners",
        "forward",
        "conv4",
        "align_corners=False, and b a bilinear resize with align_corners=True",
    ),
    (cnn, "ceil mode", "forward", "pool", "ceil_mode is False in a, and True in b"),
    (cnn, "missing norm", "structure", "stem_norm", "missing from b"),
    (cnn, "no residual", "forward", "average", "b lacks a residual connection"),
    (cnn, "flatten order", "forward", "head", "the same in another order"),
    (cnn, "kernel", "structure", "conv4", "kernel_size is (3, 3) in a, and (5, 5) in b"),
    (mlp, "activation", "forward", "act", "relu in a, and leaky_relu in b"),
    (mlp, "no activation layer", "forward", "act", "missing from b"),
    (mlp, "functional activation", "forward", "last", "a applies tanh, and b sigmoid"),
    (mlp, "no functional activation", "forward", "last", "a applies tanh, and b no activation"),
    (
        mlp,
        "scale",
        "forward",
        "last",
        "between layers differs, after 'second' and before 'last'. b's values are 2 times",
    ),
    (mlp, "equal means", "forward", OUTPUT, "the same in another order"),
    (mlp, "bias", "structure", "second", "a has a bias here, and b has none"),
    (mlp, "width", "structure", "second", "outputs is 12 in a, and 9 in b"),
    (mlp, "dropout", "settings", "drop", "[0.5] in a, and [0.2] in b"),
    (mlp, "detach", "gradients", "first", "gets no gradient in b"),
    (lstm, "layout", "forward", "lstm", "batch_first is True in a, and False in b"),
    (lstm, "first step", "forward", "head", "between layers differs, after 'gru'"),
    (lstm, "untied", "structure", "head", "a ties head.weight to embed.weight"),
    (transformer, "epsilon", "settings", "norm2", "epsilon is 1e-05 in a, and 1e-06 in b"),
    (transformer, "activation", "forward", "act", "gelu in a, and relu in b"),
    (transformer, "attention scale", "forward", "out", "after 'value' and before 'out'"),
    (transformer, "softmax axis", "forward", "out", "after 'value' and before 'out'"),
]


@pytest.mark.parametrize(
    ("family", "mistake", "stage", "layer", "cause"),
    MISTAKES,
    ids=[f"{m[0].__name__} {m[1]}" for m in MISTAKES],
)
def test_a_planted_mistake_is_found_where_it_is(sides, family, mistake, stage, layer, cause):
    nt.set_random_seed(0)
    a, b, example = sides.twins(family, mistake)
    report = nt.parity.compare(a, twins.nested(twins.parts_of(sides.b), b), example)
    found = report.first_divergence
    assert not report.ok and (found.stage, found.a) == (stage, layer), report
    assert cause in found.cause and found.cause in str(report), report
    assert found.b in (f"body.{layer}", OUTPUT) or "missing" in cause or "residual" in cause, report


def test_a_layer_too_many_is_named(sides):
    b, a, example = sides.twins(cnn, "missing norm")
    found = nt.parity.compare(a, b, example).first_divergence
    assert (found.a, found.b, found.stage) == (None, "stem_norm", "structure")


def test_a_frozen_layer_and_frozen_statistics(sides):
    a, b, example = sides.twins(cnn)
    nt.freeze_module(b.norm1)
    found = nt.parity.compare(a, b, example).divergences
    assert [(each.stage, each.a) for each in found] == [("structure", "norm1")] * 2
    for parameter in a.norm1.parameters() if sides.a == "torch" else (a.norm1.gamma, a.norm1.beta):
        parameter.requires_grad, parameter.grad_req = False, "null"
    found = nt.parity.compare(a, b, example).first_divergence
    assert (found.stage, found.mode, found.a) == ("forward", "train", "norm1")
    assert "running statistics" in found.cause


def test_losses_are_compared(sides):
    a, b, example = sides.twins(mlp)
    targets = np.random.RandomState(0).randn(4, 3)
    assert nt.parity.compare(a, b, example, loss_fn="mse", targets=targets).passed[3] == "loss"
    halved = ("mse", lambda output, target: ((output - target) ** 2).mean() / 2)
    found = nt.parity.compare(a, b, example, loss_fn=halved, targets=targets).first_divergence
    assert found.stage == "loss" and "L2Loss" in found.cause


def test_a_rate_multiplier_shows_in_the_updates(sides):
    a, b, example = sides.twins(mlp)
    (a if sides.a == "mxnet" else b).second.weight.lr_mult = 10
    found = nt.parity.compare(a, b, example).first_divergence
    assert (found.stage, found.a) == ("updates", "second") and "lr_mult" in found.cause


def test_weights_that_were_transferred_are_checked(sides):
    a, b, example = sides.twins(mlp)
    assert "weights of its own" in str(nt.parity.compare(a, b, example))
    nt.parity.transfer(a, b, example)
    assert "weights" in nt.parity.compare(a, b, example).passed
    nt.set_value(b.second.weight, sides.kits[1].weights(b)["second.weight"].T)
    found = nt.parity.compare(a, b, example).first_divergence
    assert (found.stage, found.b) == ("weights", "second")
    assert nt.parity.compare(a, b, example, weights="copy").ok


def test_known_differences_and_dropout_are_said(sides):
    report = nt.parity.compare(*sides.twins(cnn))
    assert report.ok and "keeps the biased variance" in report.known[0]
    report = nt.parity.compare(*sides.twins(decoder))
    assert report.ok and "GroupNorm" in report.known[0], report
    assert "Dropout was switched off" in str(nt.parity.compare(*sides.twins(mlp)))


def test_both_models_and_the_generators_are_left_as_they_were(sides):
    draws = []
    for compares in (False, True):
        nt.set_random_seed(0)
        a, b, example = sides.twins(cnn)
        nt.parity.transfer(a, b, example)
        before = [kit.weights(model) for kit, model in zip(sides.kits, (a, b), strict=True)]
        assert not compares or nt.parity.compare(a, b, example).ok
        for kit, model, weights in zip(sides.kits, (a, b), before, strict=True):
            assert_same_bits(kit.weights(model), weights)
        draws.append([np.random.rand(), *(kit.uniform() for kit in sides.kits)])
    assert draws[0] == draws[1]


def test_mxnets_rounding_in_a_large_resize_is_no_fault_and_hides_none(sides):
    def build(backend, factor):
        p = twins.parts_of(backend)
        layers = {"first": p.conv(1, 1), "second": p.conv(1, 1), "third": p.conv(1, 1)}

        def forward(net, x):
            return net.third(net.second(p.resize(net.first(x), 333, True)) * factor)

        return p.ready(p.module(forward, **layers))

    example = np.random.RandomState(0).randn(1, 1, 100, 100)
    assert nt.parity.compare(build(sides.a, 1), build(sides.b, 1), example, steps=1).ok
    assert (
        nt.parity.compare(build(sides.a, 1), build(sides.b, 1.01), example).first_divergence.a
        == "third"
    )


def test_a_refactor_within_one_framework(kit):
    parts = twins.parts_of(kit.name)
    example = twins.example_for(cnn)
    report = nt.parity.compare(cnn(parts), cnn(parts, "shortcut first"), example)
    assert report.ok and not report.known
    assert (
        nt.parity.compare(cnn(parts), cnn(parts, "epsilon"), example).first_divergence.a == "norm1"
    )


def test_a_scale_on_the_other_side_of_a_layer_is_no_fault(sides):
    first, second = (kit.linear(4, 2, bias=False) for kit in sides.kits)
    a = sides.kits[0].module(lambda net, x: net.layer(x * 3), layer=first)
    b = sides.kits[1].module(lambda net, x: net.layer(x) * 3, layer=second)
    assert nt.parity.compare(a, b, sides.kits[0].data()[0]).ok


def test_a_model_that_only_runs_in_float32_and_one_that_does_not_repeat_itself(sides):
    def build(kit, extra):
        return kit.module(lambda net, x: net.layer(x) + kit.array(extra()), layer=kit.linear(4, 2))

    inputs = sides.kits[0].data()[0]
    constant = [build(kit, lambda: np.ones((24, 2), "float32")) for kit in sides.kits]
    report = nt.parity.compare(*constant, inputs)
    assert report.ok and "does not run in float64" in str(report)
    noisy = [build(kit, lambda: np.random.rand(24, 2).astype("float32")) for kit in sides.kits]
    with pytest.raises(nt.errors.UsageError, match="does not repeat itself"):
        nt.parity.compare(*noisy, inputs)


@pytest.mark.needs("mxnet")
def test_hybridized_against_eager():
    kit = kit_for("mxnet")
    import mxnet as mx

    def build(function):
        return kit.sequential(kit.linear(4, 4), kit.sequential(mx.gluon.nn.HybridLambda(function)))

    for function, expected in (
        (lambda F, x: F.tanh(x), None),
        (lambda F, x: x * (2 if F is mx.nd else 3), "1.0"),
    ):
        report = nt.parity.compare(build(function), kit.compiled(build(function)), kit.data()[0])
        assert ("compiled" in report.passed) == report.ok == (expected is None)
        assert report.ok or (report.first_divergence.stage, report.first_divergence.b) == (
            "compiled",
            expected,
        )


@pytest.mark.needs("torch", "mxnet")
def test_idioms_of_each_framework():
    """Built-in activations and flattening against layers, and time first against batch first."""
    kit_for("mxnet")
    import torch
    from mxnet.gluon import nn, rnn

    net = nn.HybridSequential()
    net.add(
        nn.Conv2D(4, 3, activation="relu"), nn.GlobalAvgPool2D(), nn.Dense(5, activation="tanh")
    )
    net.initialize()
    net.hybridize()
    layers = [
        torch.nn.Conv2d(3, 4, 3),
        torch.nn.ReLU(True),
        torch.nn.AdaptiveAvgPool2d(1),
        torch.nn.Flatten(),
    ]
    twin = torch.nn.Sequential(*layers, torch.nn.Linear(4, 5), torch.nn.Tanh())
    nt.testing.assert_same(net, twin, twins.example_for(cnn))
    twin[5] = torch.nn.Sigmoid()
    found = nt.parity.compare(net, twin, twins.example_for(cnn)).first_divergence
    assert (found.a, found.b) == ("2.act", "5")

    (time_first := rnn.LSTM(3)).initialize()
    a = kit_for("mxnet").module(lambda net, x: net.rnn(x.swapaxes(0, 1))[-1], rnn=time_first)
    b = kit_for("torch").module(
        lambda net, x: net.rnn(x)[1][0][0], rnn=torch.nn.LSTM(2, 3, batch_first=True)
    )
    nt.testing.assert_same(a, b, np.random.RandomState(0).randn(4, 4, 2))
