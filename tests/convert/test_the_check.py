"""The built-in check passes what is right, fails what is wrong, and says what it left out."""

import numpy as np
import pytest

import neutral_train as nt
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
        ("SoftmaxOutput(LeakyReLU(dense(x), act_type='gelu'))", (2, 4), "central differences"),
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
