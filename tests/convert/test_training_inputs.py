"""Blocks that take labels: losses, and detectors whose training branch takes more inputs."""

import runpy
from pathlib import Path

import numpy as np
import pytest

from neutral_train.cli import main

pytestmark = pytest.mark.needs("torch", "mxnet")

SOURCE = """
import mxnet as mx
from mxnet.gluon import loss, nn


class Optional(nn.HybridBlock):
    def __init__(self):
        super().__init__()
        self.dense = nn.Dense(3, in_units=4)
        self.initialize(mx.init.Constant(0.5))

    def hybrid_forward(self, F, x, target=None):
        return F.square(self.dense(x) - target) if mx.autograd.is_training() else self.dense(x)


class Strict(Optional):
    def hybrid_forward(self, F, x, *targets):
        if targets and not mx.autograd.is_training():
            raise TypeError("Evaluation takes one input.")
        return F.square(self.dense(x) - targets[0]) if mx.autograd.is_recording() else self.dense(x)


class Untraceable(Optional):
    def hybrid_forward(self, F, x, mask=None):
        if mask is None or mx.autograd.is_training():
            return self.dense(x)
        return self.dense(x) * mask[:, :3]


def block():
    return {}
"""


def convert(block, *shapes):
    Path("old.py").write_text(SOURCE.format(block))
    return main(["convert", "old.py:block", *shapes])


def converted():
    from safetensors.torch import load_file

    model = runpy.run_path("converted/model.py")["Model"]()
    model.load_state_dict(load_file("converted/weights.safetensors"))
    return model


@pytest.mark.parametrize(
    ("block", "shapes"),
    [
        ("loss.L2Loss()", []),
        ("loss.L1Loss()", ["4x3", "4x3", "4x1"]),
        ("loss.SigmoidBCELoss()", ["4x3", "4x3"]),
        ("loss.SoftmaxCELoss()", ["4x3", "4"]),
        ("loss.TripletLoss()", ["4x3", "4x3", "4x3"]),
    ],
)
def test_a_loss_block(mx, block, shapes):
    import torch

    assert convert(block, *shapes) == 0
    random = np.random.RandomState(0)
    sizes = [tuple(map(int, shape.split("x"))) for shape in shapes or ["4x3x2x2"] * 2]
    inputs = [random.randint(0, 3, size).astype("float32") for size in sizes]
    expected = eval(block, {"loss": mx.gluon.loss})(*map(mx.nd.array, inputs)).asnumpy()
    np.testing.assert_allclose(converted()(*map(torch.tensor, inputs)), expected, atol=1e-5)


def test_too_few_shapes_are_answered_with_the_inputs_names(mx, capsys):
    assert convert("Optional()", "2x4") == 2
    assert "takes 2 inputs (data0, target)" in capsys.readouterr().err


def test_an_input_is_not_dropped_because_evaluation_cannot_trace_it(mx, capsys):
    assert convert("Untraceable()", "2x4", "2x3") == 2
    assert "cannot be traced in evaluation" in capsys.readouterr().err
