"""Right twins that are built in unusual ways, each beside a wrong one."""

import sys
import threading

import numpy as np
import pytest

import neutral_train as nt
from support import kit_for

pytestmark = pytest.mark.needs("torch", "mxnet")

ROWS = np.random.RandomState(0).randn(4, 4)


@pytest.fixture
def kits():
    return kit_for("mxnet"), kit_for("torch")


def test_a_block_with_two_parents(kits):
    def build(kit, shares=True):
        blocks = [kit.sequential(kit.linear(4, 4)) for _ in range(2)]
        used = blocks[:1] * 2 if shares else blocks
        return kit.sequential(*(kit.sequential(kit.linear(4, 4), block) for block in used))

    for first, second in (kits, kits[::-1]):
        assert (report := nt.parity.compare(build(first), build(second), ROWS, steps=1)).ok, report
    assert not nt.parity.compare(build(kits[0]), build(kits[1], shares=False), ROWS, steps=0).ok


def test_twins_that_draw_in_training_only(kits):
    import mxnet as mx
    import torch

    def old(net, x):
        x = net.layer(x)
        return x * mx.nd.random.uniform_like(x) if mx.autograd.is_training() else x / 2

    class Old(mx.gluon.Block):
        forward = old

    def twin(draws):
        def new(net, x):
            return net.layer(x) * (torch.rand_like(x) if draws and net.training else 0.5)

        return kits[1].module(new, layer=kits[1].linear(4, 4))

    (a := Old()).layer = kits[0].linear(4, 4)
    for source in (a, nt.parity.record(a, ROWS, "a.safetensors")):
        report = nt.parity.compare(source, twin(True), ROWS)
        assert report.ok and "train mode was left out" in str(report)
        assert "b draws none" in nt.parity.compare(source, twin(False), ROWS).first_divergence.cause


def test_a_graph_that_ties_and_repeats_its_weights(kits):
    import mxnet as mx

    data, table, weight = map(mx.sym.var, ("data", "table", "step_weight"))
    x = mx.sym.Embedding(data, table, 5, 4)
    for _ in range(2):
        x = mx.sym.tanh(mx.sym.FullyConnected(x, weight, num_hidden=4, no_bias=True))
    old = mx.gluon.SymbolBlock(mx.sym.FullyConnected(x, table, num_hidden=5), data)
    old.initialize()
    from torch import nn

    step = nn.Linear(4, 4, bias=False)
    new = nn.Sequential(nn.Embedding(5, 4), step, nn.Tanh(), step, nn.Tanh(), nn.Linear(4, 5))
    assert "ties" in nt.parity.compare(old, new, np.arange(5)).first_divergence.cause
    new[5].weight = new[0].weight
    assert (report := nt.parity.compare(old, new, np.arange(5))).ok, report


def test_ids_that_the_twin_rounds_before_its_embedding_are_not_blamed(kits):
    from mxnet import gluon
    from torch import nn

    old = gluon.nn.HybridSequential()
    old.add(gluon.nn.Embedding(3, 4), gluon.nn.Activation("relu"), gluon.nn.Dense(2))
    old.initialize()

    class Twin(nn.Sequential):
        def forward(self, x):
            return super().forward(x.long().clamp(0, 2))

    floats = np.array([-1.5, 0.7, 1.2, 2.9, 7])
    for activation, blamed in ((nn.ReLU(), None), (nn.Tanh(), "1")):
        report = nt.parity.compare(
            old, Twin(nn.Embedding(3, 4), activation, nn.Linear(4, 2)), floats
        )
        assert (report.first_divergence and report.first_divergence.b) == blamed, report


@pytest.mark.parametrize("tool", ["summary", "compare"])
def test_the_work_grows_with_the_depth_and_not_its_square(kits, tool):
    def num_calls(depth):
        gluon = kits[0]
        a, b = (
            gluon.sequential(*(gluon.compiled(gluon.linear(4, 4)) for _ in range(depth)))
            for _ in range(2)
        )
        calls = []
        for start in (sys.setprofile, threading.setprofile):  # MXNet's part has its own thread.
            start(lambda *_: calls.append(None))
        try:
            if tool == "summary":
                nt.debug.summary(a, (4, 4))
            else:
                assert nt.parity.compare(a, b, ROWS, modes="eval").ok
        finally:
            sys.setprofile(None)
            threading.setprofile(None)
        return len(calls)

    num_calls(1)
    assert num_calls(64) < 4.4 * num_calls(16)
