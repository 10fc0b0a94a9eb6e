"""Module checkpoints, through `load_symbol` and through the converter, against MXNet's Module."""

import json
import re
from pathlib import Path

import numpy as np
import pytest

import neutral_train as nt
from neutral_train.errors import UsageError
from neutral_train_mxnet_entry.symbol_json import read_graph
from support import kit_for

pytestmark = pytest.mark.needs("mxnet")

RANDOM = np.random.RandomState(0)
ROWS, CLASSES, VALUES = RANDOM.randn(6, 5), np.array([0, 2, 1, 2, 0, 1]), RANDOM.rand(6, 3)


@pytest.fixture
def mx():
    kit_for("mxnet")
    import mxnet

    return mxnet


@pytest.fixture
def load(kit):
    """Either way to a model, from the same arguments."""
    from neutral_train_mxnet import load_symbol
    from neutral_train_torch import from_mxnet

    def converted(*files, output=None):
        return from_mxnet(*files, output=output, verify=False)

    return load_symbol if kit.name == "mxnet" else converted


def saved(mx, symbol, **shapes):
    """Write m-symbol.json and m-0003.params, as a Module does. Return that."""
    labels = [(name, shape) for name, shape in shapes.items() if name != "data"]
    module = mx.mod.Module(symbol, label_names=[name for name, _ in labels])
    module.bind([("data", shapes.get("data", ROWS.shape))], labels or None)
    module.init_params(mx.init.Normal(0.5))
    module.save_checkpoint("m", 3)
    return module


def scores(mx, **options):
    hidden = mx.sym.FullyConnected(mx.sym.var("data"), num_hidden=4, name="fc1", **options)
    hidden = mx.sym.tanh(mx.sym.BatchNorm(hidden, name="bn"), name="act")
    return mx.sym.FullyConnected(hidden, num_hidden=3, name="fc2")


def one_step(model, batch, loss_fn, lr=1.0):
    options = {"max_iters": 1, "loss_fn": loss_fn, "work_dir": None}
    nt.Trainer(model, nt.optim.SGD(lr), None, [batch], **options).train()


def weights(kit, model):
    return {name.replace(".", "_"): values for name, values in kit.weights(model).items()}


@pytest.mark.parametrize(
    ("head", "options", "label", "factor", "said"),
    [
        ("SoftmaxOutput", {}, CLASSES, 1, "normalization=null"),
        ("SoftmaxOutput", {"grad_scale": 3}, CLASSES, 3, "times 3"),
        (
            "SoftmaxOutput",
            {"use_ignore": True, "ignore_label": 2, "normalization": "valid"},
            CLASSES,
            1 / 6,  # A Module divides by the batch size once more.
            "label 2 changed to -100",
        ),
        ("LogisticRegressionOutput", {}, VALUES, 1, "logits in training"),
        ("LinearRegressionOutput", {}, VALUES, 0.5, "halved"),
        ("MAERegressionOutput", {}, VALUES, 1, "its prediction"),
    ],
)
def test_the_loss_that_is_named_trains_as_the_module_did(
    mx, kit, load, caplog, head, options, label, factor, said
):
    module = saved(mx, getattr(mx.sym, head)(scores(mx), name="y", **options), y_label=label.shape)
    model = load("m-symbol.json")
    assert said in caplog.text
    batch = mx.io.DataBatch([mx.nd.array(ROWS)], [mx.nd.array(label)])
    module.forward(batch, is_train=False)
    expected = module.get_outputs()[0].asnumpy()
    np.testing.assert_allclose(nt.predict(model, ROWS[:2]), expected[:2], atol=1e-5)
    module.init_optimizer(optimizer_params={"learning_rate": 1.0})
    module.forward_backward(batch)
    module.update()
    label = np.where(label == options.get("ignore_label"), -100, label)
    one_step(model, (ROWS, label), re.search(r'loss_fn is "(\w+)"', caplog.text)[1], factor)
    ours, (theirs, states) = weights(kit, model), module.get_params()
    for name in ("fc1_weight", "fc2_weight", "fc2_bias"):
        np.testing.assert_allclose(ours[name], theirs[name].asnumpy(), atol=1e-5)
    (mean,) = (values for name, values in ours.items() if name.endswith("_mean"))
    np.testing.assert_allclose(mean, states["bn_moving_mean"].asnumpy(), atol=1e-5)


@pytest.mark.parametrize("options", [{}, {"multi_output": True}, {"preserve_shape": True}])
def test_probabilities_on_more_axes_and_behind_a_transpose(mx, kit, load, options):
    data, cube = mx.sym.var("data"), RANDOM.randn(2, 3, 4).astype("float32")
    symbol = mx.sym.transpose(mx.sym.SoftmaxOutput(data * 2, data, **options), (0, 2, 1))
    symbol.save("m-symbol.json")
    mx.nd.save("m-0000.params", {"arg:data": mx.nd.ones(1)})
    model = load("m")
    (expected,) = symbol.eval(data=mx.nd.array(cube))
    np.testing.assert_allclose(nt.predict(model, cube), expected.asnumpy(), atol=1e-6)
    with mx.autograd.train_mode():
        seen = (model.train() if kit.name == "torch" else model)(kit.array(cube))
    np.testing.assert_allclose(kit.numpy(seen), 2 * cube.transpose(0, 2, 1))


def test_a_graph_that_computes_its_loss_takes_the_label_last(mx, kit, load, caplog):
    output = scores(mx)
    loss = mx.sym.MakeLoss(mx.sym.square(mx.sym.var("label") - output), normalization="batch")
    symbol = mx.sym.Group([loss, mx.sym.MakeLoss(output, grad_scale=0)])
    module = saved(mx, symbol, label=VALUES.shape)
    model = load("m-symbol.json")
    assert caplog.text.count("is a loss already") == 1 and "over the batch size" in caplog.text
    module.init_optimizer(optimizer_params={"learning_rate": 0.1, "rescale_grad": 1})
    module.forward_backward(mx.io.DataBatch([mx.nd.array(ROWS)], [mx.nd.array(VALUES)]))
    module.update()
    one_step(model, ((ROWS, VALUES),), lambda both: both[0].sum() / 6 + both[1].sum(), 0.1)
    expected = module.get_params()[0]["fc1_weight"].asnumpy()
    np.testing.assert_allclose(weights(kit, model)["fc1_weight"], expected, atol=1e-5)


def test_the_cut(mx, load):
    symbol = mx.sym.SVMOutput(scores(mx), name="y")
    arguments, states = saved(mx, symbol, y_label=(6,)).get_params()
    inner = symbol.get_internals()["act_output"]
    given = {**arguments, "data": mx.nd.array(ROWS)}
    (expected,) = inner.bind(mx.cpu(), given, aux_states=states).forward()
    for name in ("act", "act_output"):
        found = nt.predict(load("m-symbol.json", output=name), ROWS)
        np.testing.assert_allclose(found, expected.asnumpy(), atol=1e-5)
    both = nt.predict(load("m-symbol.json", output=["y", "fc1"]), ROWS)
    assert [each.shape for each in both] == [(6, 3), (6, 4)]
    with pytest.raises(UsageError, match=r"no layer 'fc'. Did you mean fc2, fc1.*are y, fc2, act"):
        load("m-symbol.json", output="fc")


def test_what_is_missing_is_named(mx, load):
    saved(mx, scores(mx))
    whole = mx.nd.load("m-0003.params")
    mx.nd.save("m-0004.params", {n: a for n, a in whole.items() if "fc2" not in n})
    for files, said in [
        (["m-symbol.json"], "several: m-0004.params, m-0003.params"),
        (["m-symbol.json", "m-0004.params"], "lacks 'fc2_weight', 'fc2_bias'.*cut the graph"),
        (["m-symbol.json", "m-0005.params"], "no weights file"),
        (["m-symbol.json", "m-symbol.json"], r"\.params file"),
        (["n-symbol.json"], "Cannot read the symbol file"),
    ]:
        with pytest.raises(UsageError, match=said):
            load(*files)
    assert nt.predict(load("m", "m-0004.params", output="act"), ROWS).shape == (6, 4)


def old_graph():
    """As MXNet 0.8 wrote it."""

    def node(name, op="null", inputs=(), attr=(), **param):
        links = [[n, 0] for n in inputs]
        return {"op": op, "name": name, "param": param, "inputs": links, "attr": dict(attr)}

    marks = {"weight_lr_mult": "0", "bias_lr_mult": "2", "ctx_group": "stage1"}
    nodes = [node("data"), node("fc_weight"), node("fc_bias", attr={"wd_mult": "0.5"})]
    nodes += [node("fc", "FullyConnected", (0, 1, 2), marks, num_hidden="5")]
    nodes += [node("bn_gamma"), node("bn_beta"), node("bn", "BatchNorm", (3, 4, 5))]
    nodes += [node("best", "argmax", (6,), axis="-1")]
    return json.dumps({"nodes": nodes, "arg_nodes": [0, 1, 2, 4, 5], "heads": [[6, 0], [7, 0]]})


def test_old_json_is_upgraded_as_mxnet_does_it(mx):
    theirs = mx.sym.load_json(old_graph())
    ours = mx.sym.load_json(json.dumps(read_graph(old_graph(), "")))
    assert ours.list_arguments() == theirs.list_arguments()
    assert ours.list_auxiliary_states() == theirs.list_auxiliary_states()
    assert ours.attr_dict() == {n: a for n, a in theirs.attr_dict().items() if "moving" not in n}


def test_old_json_loads_quietly_and_keeps_what_is_frozen(mx, kit, load, capfd):
    Path("m-symbol.json").write_text(old_graph())
    names = (
        "arg:fc_bias",
        "arg:bn_gamma",
        "arg:bn_beta",
        "aux:bn_moving_mean",
        "aux:bn_moving_var",
    )
    mx.nd.save("m-0000.params", {"arg:fc_weight": mx.nd.eye(5)} | {n: mx.nd.ones(5) for n in names})
    model = load("m-symbol.json", output="fc")
    one_step(model, (ROWS,), lambda output: output.sum() / 6)
    after = weights(kit, model)
    np.testing.assert_array_equal(after["fc_weight"], np.eye(5))
    np.testing.assert_allclose(after["fc_bias"], -1 if kit.name == "mxnet" else 0, atol=1e-6)
    assert nt.predict(load("m-symbol.json", output="bn"), ROWS).shape == (6, 5)
    assert "upgrad" not in capfd.readouterr().err


def test_a_loaded_block_exports_nests_and_refuses_a_second_softmax(mx):
    from neutral_train_mxnet import load_symbol

    saved(mx, mx.sym.SoftmaxOutput(scores(mx), name="y"), y_label=(6,))
    model = load_symbol("m")
    with pytest.raises(UsageError, match="gives probabilities"):
        nt.evaluate(model, [(ROWS, CLASSES)], {"loss": "cross_entropy"})
    net = mx.gluon.nn.HybridSequential()
    net.add(model)
    net.hybridize()
    one_step(net, (ROWS, CLASSES), "cross_entropy")
    one_step(alone := load_symbol("m"), (ROWS, CLASSES), "cross_entropy")
    model.export("tuned")
    assert "SoftmaxOutput" in Path("tuned-symbol.json").read_text()
    found = nt.predict(load_symbol("tuned"), ROWS)
    np.testing.assert_allclose(found, nt.predict(alone, ROWS), atol=1e-6)


def test_a_recurrent_cell_that_was_saved_gate_by_gate(mx, load):
    cell = mx.rnn.GRUCell(2)
    data = mx.sym.var("data")
    module = saved(mx, symbol := cell(data, [mx.sym.slice_axis(data, 1, 0, 2)])[0])
    mx.rnn.save_rnn_checkpoint(cell, "m", 3, symbol, *module.get_params())
    module.forward(mx.io.DataBatch([mx.nd.array(ROWS)]), is_train=False)
    expected = module.get_outputs()[0].asnumpy()
    np.testing.assert_allclose(nt.predict(load("m"), ROWS), expected, atol=1e-5)
