"""Twins as people write them: a hybridized Gluon net with its default weights, and its port."""

import numpy as np
import pytest

import neutral_train as nt
from support import kit_for

pytestmark = pytest.mark.needs("torch", "mxnet")

IMAGES, ROWS, STEPS = (
    np.random.RandomState(0).randn(*shape) for shape in ((4, 3, 8, 8), (4, 6), (4, 5, 8))
)


class Layers:
    def __init__(self):
        self.gluon, self.torch = kit_for("mxnet"), kit_for("torch")
        import mxnet
        import torch

        nt.set_random_seed(0)
        self.g, self.rnn, self.t, self.mx = mxnet.gluon.nn, mxnet.gluon.rnn, torch.nn, mxnet

    def compare(self, old, new, example):
        old = self.gluon.sequential(*old) if isinstance(old, list) else old
        new = self.t.Sequential(*new) if isinstance(new, list) else new
        old.initialize()
        old.hybridize()
        return nt.parity.compare(old, new, example)

    def first_of(self, layer):
        return self.torch.module(lambda net, x: net.layer(x)[0], layer=layer)


@pytest.fixture
def s():
    return Layers()


def assert_found(report, stage, text):
    assert not report.ok and report.first_divergence.stage == stage, report
    assert text in report.first_divergence.cause, report


def test_relu6_shows_on_large_inputs(s):
    old = [s.g.Conv2D(4, 3), s.g.BatchNorm(), s.g.Activation("relu"), s.g.Dense(3)]
    new = [s.t.Conv2d(3, 4, 3), s.t.BatchNorm2d(4), s.t.ReLU6(), s.t.Flatten(), s.t.Linear(144, 3)]
    assert_found(s.compare(old, new, IMAGES), "forward", "relu in a, and relu6 in b")


def test_a_fault_that_later_layers_wash_out(s):
    old = [s.g.Dense(6, activation="sigmoid") for _ in range(9)]
    new = [
        layer for n in range(9) for layer in (s.t.Linear(6, 6), s.t.Sigmoid() if n else s.t.Tanh())
    ]
    assert_found(s.compare(old, new, ROWS), "forward", "sigmoid in a, and tanh in b")


def test_gelu_by_tanh(s):
    rough = s.torch.layer(lambda x: s.t.functional.gelu(x, approximate="tanh"))
    report = s.compare(
        [s.g.Dense(8), s.g.GELU(), s.g.Dense(3)], [s.t.Linear(6, 8), rough, s.t.Linear(8, 3)], ROWS
    )
    assert_found(report, "forward", "a applies gelu, and b gelu by tanh")


def test_a_mask_hides_nothing(s):
    def masked(kit, function):
        mask = np.array([0, 0, -1e9])
        return kit.module(
            lambda n, x: function(n.layer(x)) + kit.array(mask), layer=kit.linear(6, 3, "float64")
        )

    old, new = masked(s.gluon, lambda x: x.relu()), masked(s.torch, lambda x: x.tanh())
    assert not nt.parity.compare(old, new, ROWS, modes=["eval"]).ok


@pytest.mark.parametrize("change", ["swapped", "moved", "after the relu"])
def test_dropout_must_be_in_the_same_place(s, change):
    old = [s.g.Dense(6), s.g.Dropout(0.1), s.g.Activation("relu"), s.g.Dense(6), s.g.Dropout(0.5)]
    first, second = (s.t.Dropout(p) for p in ((0.5, 0.1) if change == "swapped" else (0.1, 0.5)))
    tail = [second, s.t.Linear(6, 6)] if change == "moved" else [s.t.Linear(6, 6), second]
    report = s.compare(old, [s.t.Linear(6, 6), s.t.ReLU(), first, *tail], ROWS)
    assert [each.stage for each in report.divergences] == ["settings"] * (
        change != "after the relu"
    )


def test_dicts_are_compared_by_key_and_crossed_names_are_pointed_out(s, warnings_logged):
    def heads(kit, forward):
        return kit.module(forward, size=kit.linear(6, 2), offset=kit.linear(6, 2, seed=3))

    old = heads(s.gluon, lambda n, x: {"size": n.size(x), "offset": n.offset(x).tanh()})
    new = heads(s.torch, lambda n, x: {"offset": n.offset(x).tanh(), "size": n.size(x)})
    assert nt.parity.compare(old, new, ROWS).ok
    wrong = heads(s.torch, lambda n, x: {"offset": n.size(x), "size": n.offset(x).tanh()})
    assert_found(nt.parity.compare(old, wrong, ROWS), "forward", "another order")
    crossed = heads(s.torch, lambda n, x: {"size": n.offset(x), "offset": n.size(x).tanh()})
    nt.parity.transfer(old, crossed, ROWS)
    assert "against their names: a's size is b's offset" in warnings_logged()[0]


def test_an_output_that_would_broadcast(s):
    report = s.compare([s.g.Dense(1)], [s.t.Linear(6, 1), s.t.Flatten(0)], ROWS)
    assert_found(report, "forward", "a returns 4x1, and b returns 4")


def test_indices_among_the_outputs_and_a_dense_head_for_a_convolution(s):
    old = s.gluon.module(
        lambda n, x: (y := n.head(x.mean((2, 3), keepdims=True)).flatten(), y.argmax(1)),
        head=s.g.Conv2D(5, 1),
    )
    new = s.torch.module(
        lambda n, x: (y := n.head(x.mean((2, 3))), y.argmax(1)), head=s.t.Linear(3, 5)
    )
    assert "updates" in s.compare(old, new, IMAGES).passed


def test_a_hybridized_lstm_and_an_unrolled_cell(s):
    new = s.first_of(s.t.LSTM(8, 4, batch_first=True))
    assert "compiled" in s.compare([s.rnn.LSTM(4, layout="NTC", input_size=8)], new, STEPS).passed
    old = s.gluon.module(
        lambda n, x: n.cell.unroll(5, x, merge_outputs=True)[0], cell=s.rnn.LSTMCell(4)
    )
    assert (report := s.compare(old, new, STEPS)).ok, report


@pytest.mark.parametrize("kind", ["GRU", "LSTM"])
def test_stacked_recurrent_layers_straight_on_the_input(s, kind):
    old = [getattr(s.rnn, kind)(4, 2, input_size=8)]
    assert "updates" in s.compare(old, s.first_of(getattr(s.t, kind)(8, 4, 2)), STEPS).passed


def test_selu_is_compared_by_the_gradient_that_the_trainer_uses(s):
    report = s.compare(
        [s.g.Dense(4), s.g.SELU(), s.g.Dense(2)],
        [s.t.Linear(6, 4), s.t.SELU(), s.t.Linear(4, 2)],
        ROWS,
    )
    assert report.ok and not report.known and {"gradients", "updates"} <= set(report.passed)


def test_an_exported_graph(s):
    net = s.gluon.compiled(s.gluon.mlp(norm=True))
    inputs = s.gluon.data()[0]
    net(s.gluon.array(inputs))
    net.export("net")
    imported = s.mx.gluon.SymbolBlock.imports("net-symbol.json", "data", "net-0000.params")
    nt.parity.transfer(imported, new := s.torch.mlp(norm=True), inputs)
    assert (report := nt.parity.compare(imported, new, inputs, steps=0)).ok, report


def test_a_constant_or_a_setting_that_does_not_show_is_noted(s):
    class Old(s.g.HybridBlock):
        def __init__(self):
            super().__init__()
            self.mean, self.pool = (
                self.params.get_constant("mean", np.ones((3, 1, 1))),
                s.g.MaxPool2D(),
            )

        def hybrid_forward(self, F, x, mean):
            return self.pool(F.broadcast_sub(x, mean))

    new = s.torch.module(lambda n, x: n.pool(x - n.mean), pool=s.t.MaxPool2d(2, ceil_mode=True))
    new.register_buffer("mean", s.torch.array(np.zeros((1, 3, 1, 1), "float32")))
    text = str(s.compare(Old(), new, IMAGES))
    assert "constants mean differ from a's" in text and "ceil_mode is False in a" in text
