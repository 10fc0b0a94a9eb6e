"""How a batch reaches a model."""

import numpy as np
import pytest

import neutral_train as nt
from neutral_train.errors import DataError
from support import assert_close, assert_same_bits


def model_of(kit, forward):
    """A model with that function's signature, and a dense layer."""
    model = kit.module(None, layer=kit.linear(4, 2))
    model.__class__ = type("Net", (type(model),), {"forward": forward})
    return model


def test_a_dict_is_spread_over_the_arguments_that_it_names(kit, trainer_for):
    model, plain = kit.keyword_module(), kit.linear(4, 2)
    batches = [{"y": y, "x": x} for x, y in kit.batches()]
    expected = nt.evaluate(plain, kit.batches(), "mse")["mse"]
    assert nt.evaluate(model, batches) == {"loss": pytest.approx(expected)}
    trainer = trainer_for(model, loader=batches, loss_fn=None)
    assert nt.debug.diagnose(trainer).ok
    assert nt.debug.summary(model, batches[0]).layers[0].output_shapes == [(8, 2)]
    trainer.train()
    trainer_for(plain, work_dir="plain").train()
    assert_close(kit.weights(model.layer), kit.weights(plain), 1e-6)
    with pytest.raises(DataError, match=r"keys \['x', 'z'\], but Net takes \['x', 'y'\]"):
        nt.predict(model, {"x": batches[0]["x"], "z": 1})


def named_like_a_key(self, x):
    return self.layer(x["x"])


def with_an_option(self, x, scale=1):
    return self.layer(x["x"]) * scale


def declared_as_a_dict(self, x: dict, y=None):
    return self.layer(x["x"])


def with_anything(self, *inputs):
    return self.layer(inputs[0]["x"])


def with_optional_inputs(self, x=None, y=None):
    return self.layer(x)


def with_an_optional_target(self, x, y=None):
    assert y is not None
    return self.layer(x)


@pytest.mark.parametrize(
    ("forward", "keys"),
    [
        (named_like_a_key, "x"),
        (named_like_a_key, "xy"),
        (with_an_option, "x"),
        (with_an_option, "xy"),
        (declared_as_a_dict, "xy"),
        (with_anything, "xy"),
        (with_optional_inputs, "x"),
        (with_an_optional_target, "xy"),
    ],
)
def test_a_dict_stays_whole_where_the_model_may_mean_that(kit, forward, keys):
    model, x = model_of(kit, forward), kit.data(3)[0]
    expected = kit.numpy(model.layer(kit.array(x)))
    np.testing.assert_array_equal(nt.predict(model, dict.fromkeys(keys, x)), expected)


@pytest.mark.parametrize(
    "forward", [lambda self, a, b: self.layer(a - b), lambda self, p: self.layer(p[0] - p[1])]
)
def test_a_tuple_of_inputs_is_spread_where_it_cannot_be_one(kit, trainer_for, forward):
    model, plain = model_of(kit, forward), kit.linear(4, 2)
    batches = [((2 * x, x), y) for x, y in kit.batches()]
    trainer_for(model, loader=batches).train()
    trainer_for(plain, work_dir="plain").train()
    assert_same_bits(kit.weights(model.layer), kit.weights(plain))
    assert nt.evaluate(model, batches, "mse") == nt.evaluate(plain, kit.batches(), "mse")
    expected = nt.predict(plain, kit.data()[0])
    np.testing.assert_allclose(nt.predict(model, iter(batches)), expected, atol=1e-6)
    np.testing.assert_allclose(nt.predict(model, batches[0][0]), expected[:8], atol=1e-6)


@pytest.mark.needs("mxnet")
@pytest.mark.parametrize("kit", ["mxnet"], indirect=True)
def test_gluons_own_arguments_are_no_inputs(kit):
    from mxnet import gluon, init, sym

    class Scaled(gluon.HybridBlock):
        def __init__(self):
            super().__init__()
            self.scale = self.params.get("scale", shape=(1,), init=init.Constant(3))

        def hybrid_forward(self, F, a, b, scale):
            return F.broadcast_mul(a - b, scale)

    net, x = Scaled(), kit.data(3)[0]
    net.initialize()
    net.hybridize()
    a, b = sym.var("a"), sym.var("b")
    for model in (net, gluon.SymbolBlock(3 * (a - b), [a, b])):
        for inputs in ((2 * x, x), {"b": x, "a": 2 * x}):
            np.testing.assert_array_equal(nt.predict(model, inputs), 3 * x)


def test_a_dict_with_labels_is_scored_by_token_on_any_model(kit):
    def forward(self, scores, mask):
        return {"logits": scores}

    scores, labels = np.eye(3, dtype="float32")[[[0, 1], [2, 2]]], np.array([[0, -100], [2, 1]])
    batches = [
        {"scores": scores, "mask": labels, "labels": each} for each in (labels, 0 * labels - 100)
    ]
    found = nt.evaluate(model_of(kit, forward), batches, ["accuracy", "cross_entropy"])
    expected = {"accuracy": 2 / 3, "cross_entropy": np.log(2 + np.e) - 2 / 3}
    assert found == pytest.approx(expected, 1e-5)
    with pytest.raises(DataError, match="needs the key 'labels'"):
        nt.evaluate(kit.mlp(), [{"scores": scores}], "accuracy")
