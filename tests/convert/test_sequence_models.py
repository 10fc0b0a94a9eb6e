"""Recurrent layers, loops and Gluon's losses, against MXNet run on arrays."""

import json
from pathlib import Path

import numpy as np
import pytest

from neutral_train.errors import ConversionError
from neutral_train_torch import from_mxnet

pytestmark = pytest.mark.needs("torch", "mxnet")
LENGTHS = np.array([2.0, 4, 1])


def normal(*shape):
    return np.random.RandomState(sum(shape)).randn(*shape)


def block_of(mx, function, **children):
    """`function` takes F, the block and the inputs."""

    class Net(mx.gluon.HybridBlock):
        def hybrid_forward(self, F, *inputs):
            return function(F, self, *inputs)

    net = Net()
    for name, child in children.items():
        setattr(net, name, child)
    net.initialize(mx.init.Normal(0.5))
    for parameter in net.collect_params(".*bias").values():
        parameter.initialize(mx.init.Normal(0.5), force_reinit=True)
    return net


def converted(net, inputs, verifies=False):
    from neutral_train_convert.conversion import convert_and_verify
    from neutral_train_convert.mxnet_graphs.tracing import export

    traced, _ = export(net, "net", [x.shape for x in inputs])
    return convert_and_verify(traced, inputs, verifies).converted


def flat(outputs):
    is_nested = isinstance(outputs, (list, tuple))
    return [y for each in outputs for y in flat(each)] if is_nested else [outputs]


def assert_alike(mx, port, original, inputs, weights=(), fixed=()):
    """`original` takes MXNet's arrays. The inputs numbered in `fixed` have no gradient."""
    import torch

    arrays = [mx.nd.array(x) for x in inputs]
    tensors = [torch.tensor(x, dtype=torch.float32, requires_grad=True) for x in inputs]
    for each in arrays:
        each.attach_grad()
    with mx.autograd.record():
        theirs = flat(original(*arrays))
    ours = flat(port.model(*tensors))
    heads = [normal(*y.shape) + n for n, y in enumerate(theirs)]
    mx.autograd.backward(theirs, [mx.nd.array(head) for head in heads])
    sum((y * torch.tensor(head)).sum() for y, head in zip(ours, heads, strict=True)).backward()
    state = port.model.state_dict(keep_vars=True)
    pairs = [
        *zip(ours, theirs, strict=True),
        *((tensors[n].grad, x.grad) for n, x in enumerate(arrays) if n not in fixed),
        *((state[port.source.places[each.name][0]].grad, each.grad()) for each in weights),
    ]
    for own, other in pairs:
        assert own.shape == other.shape
        np.testing.assert_allclose(
            own.detach(), other.asnumpy(), 1e-4, 1e-4, err_msg=port.source.code
        )


def assert_converts(mx, net, inputs, fixed=()):
    port = converted(net, inputs, verifies=True)
    assert_alike(mx, port, net, inputs, net.collect_params().values(), fixed)
    return port


CELLS = {
    "LSTM": lambda rnn, _: rnn.LSTMCell(3),
    "GRU": lambda rnn, _: rnn.GRUCell(3),
    "two ways": lambda rnn, _: rnn.BidirectionalCell(rnn.RNNCell(3), rnn.GRUCell(2)),
    "convolutional": lambda _, more: more.Conv1DLSTMCell((2, 3), 2, 1, 1),
}


@pytest.mark.parametrize("cell", CELLS)
def test_an_unrolled_cell_starts_from_zeros_of_any_batch(mx, cell):
    def unrolled(F, net, x):
        return net.cell.unroll(2, x, merge_outputs=True)

    net = block_of(mx, unrolled, cell=CELLS[cell](mx.gluon.rnn, mx.gluon.contrib.rnn))
    step = (2, 3) if cell == "convolutional" else (5,)
    port = converted(net, [normal(3, 2, *step)], verifies=cell == "GRU")
    assert_alike(mx, port, net, [normal(4, 2, *step)], net.collect_params().values())


def test_zeros_are_whole_so_that_each_sample_gets_its_own_dropout(mx):
    import torch

    def masked(F, net, x):
        zeros = F.zeros((0, 50))
        return F.Dropout(F.ones_like(zeros), 0.5) + (x + 1 if mx.autograd.is_training() else x)

    model = converted(block_of(mx, masked), [normal(2, 50)]).model
    assert len(model(torch.zeros(3, 50)).unique(dim=0)) == 3
    assert torch.equal(model.eval()(torch.zeros(4, 50)), torch.ones(4, 50))


def test_zoneout_is_verified(mx):
    cell = mx.gluon.rnn.ZoneoutCell(mx.gluon.rnn.RNNCell(8), 0.5, 0.5)
    net = block_of(mx, lambda F, net, x: net.cell.unroll(2, x, merge_outputs=True)[0], cell=cell)
    assert "Dropout(0.5)" in converted(net, [normal(3, 2, 2)], verifies=True).source.code


def test_a_length_that_nothing_tells_is_refused(mx):
    net = block_of(mx, lambda F, net, x: (x, F.zeros((0, 3))))
    with pytest.raises(ConversionError, match="_zeros with a length left open"):
        converted(net, [normal(2, 3)])


def test_an_unrolled_cell_with_lengths(mx):
    def unrolled(F, net, x, lengths):
        return net.cell.unroll(4, x, merge_outputs=True, valid_length=lengths)

    rnn = mx.gluon.rnn
    net = block_of(mx, unrolled, cell=rnn.BidirectionalCell(rnn.RNNCell(2), rnn.RNNCell(2)))
    inputs = [normal(3, 4, 2), LENGTHS]
    assert_alike(mx, converted(net, inputs), net, inputs, net.collect_params().values(), [1])


def stepped(mx, layer, cell_kind):
    """The fused layer's weights in plain cells, whose gradients are right."""

    def run(x, lengths=None):
        parameters, last = layer.collect_params(), []
        for level in range(layer._num_layers):
            cells = [
                cell_kind(prefix=f"{layer.prefix}{way}{level}_", params=parameters)
                for way in "lr"[: layer._dir]
            ]
            cell = mx.gluon.rnn.BidirectionalCell(*cells) if cells[1:] else cells[0]
            x, states = cell.unroll(len(x), x, None, "TNC", True, lengths)
            last += states
        count = len(last) // (layer._num_layers * layer._dir)
        return x, [mx.nd.stack(*last[n::count]) for n in range(count)]

    return run


def cell_of(kind, hidden, **options):
    def make(prefix, params):
        cell = kind(hidden, prefix="", **options)
        for name in list(cell._reg_params):
            cell._reg_params[name] = params[prefix + name]
        return cell

    return make


@pytest.mark.parametrize("is_packed", [False, True])
@pytest.mark.parametrize(
    ("kind", "has_lengths"), [("LSTM", True), ("projection", False), ("GRU", False), ("RNN", False)]
)
def test_a_fused_layer(mx, kind, is_packed, has_lengths):
    """MXNet has lengths, and a projection's gradient, on a GPU only. So cells stand in for it."""
    rnn, options = mx.gluon.rnn, {"projection_size": 2} if kind == "projection" else {}
    cell = mx.gluon.contrib.rnn.LSTMPCell if options else getattr(rnn, f"{kind}Cell")
    options |= {"activation": "tanh"} if kind == "RNN" else {}
    layer = getattr(rnn, kind.replace("projection", "LSTM"))(
        3, 2, bidirectional=True, input_size=5, **options
    )
    layer._use_sequence_length = has_lengths

    def run(F, net, x, lengths=None):
        states = layer.begin_state(func=F.zeros)
        if not is_packed:
            return layer(x, states, lengths) if has_lengths else layer(x, states)
        weights = {name: 1 * each.var() for name, each in layer._reg_params.items()}
        return layer._forward_kernel(F, x, states, lengths, **weights)

    net, inputs = block_of(mx, run, layer=layer), [normal(4, 3, 5), LENGTHS][: 1 + has_lengths]
    port = converted(net, inputs)
    if has_lengths or "projection_size" in options:
        with pytest.raises(ConversionError, match=r"on a GPU only.*--no-verify"):
            converted(net, inputs, verifies=True)
    assert ("PackedRNN" in port.source.code) == is_packed
    original = stepped(mx, layer, cell_of(cell, 3, **options))
    assert_alike(mx, port, original, inputs, net.collect_params().values(), [1])


@pytest.mark.parametrize("is_fused", [False, True])
@pytest.mark.parametrize("mode", ["lstm", "gru", "rnn_relu"])
def test_a_checkpoint_that_was_saved_gate_by_gate(mx, mode, is_fused):
    import torch

    cell = mx.rnn.FusedRNNCell(3, 2, mode, bidirectional=True)
    cell = cell if is_fused else cell.unfuse()
    symbol = cell.unroll(2, mx.sym.var("data"), layout="TNC", merge_outputs=True)[0]
    x = normal(2, 4, 5).astype("float32")
    shapes = zip(symbol.list_arguments(), symbol.infer_shape(data=x.shape)[0], strict=True)
    weights = {name: mx.nd.random.normal(0, 0.5, shape) for name, shape in shapes if name != "data"}
    mx.rnn.save_rnn_checkpoint(cell, "m", 0, symbol, weights, {})
    shapes = [x.shape] * is_fused
    model = from_mxnet("m-symbol.json", "m-0000.params", input_shapes=shapes, verify=is_fused)
    theirs = symbol.eval(data=mx.nd.array(x), **weights)[0].asnumpy()
    np.testing.assert_allclose(model(torch.tensor(x)).detach(), theirs, atol=1e-5)


def test_loops(mx):
    def loops(F, net, x, start, gain):
        def step(item, states):
            output, states = net.cell(F.broadcast_mul(item, scaled), states)
            return [net.head(output), item], states

        scaled, first = gain * 2, net.head(start)
        (y, items), states = F.contrib.foreach(step, x, [start, start + 1])
        _, total = F.contrib.foreach(
            lambda pair, sum: ([], sum * pair[0] + pair[1]), [y, y * 2], first
        )
        return items, total, states

    children = {
        "cell": mx.gluon.rnn.LSTMCell(3, input_size=5),
        "head": mx.gluon.nn.Dense(2, in_units=3),
    }
    net, others = block_of(mx, loops, **children), [normal(2, 3), normal(1, 5)]
    port = assert_converts(mx, net, [normal(4, 2, 5), *others])
    assert "self.training" not in port.source.code
    port.model.zero_grad()
    assert_alike(mx, port, net, [normal(6, 2, 5), *others], net.collect_params().values())


def test_a_loop_with_dropout_is_verified(mx):
    def loop(F, net, x):
        return F.contrib.foreach(lambda item, _: (F.Dropout(item), []), x, [])[0]

    assert "Dropout(0.5)" in converted(block_of(mx, loop), [normal(2, 40, 50)], True).source.code


def test_a_refusal_names_the_operator_inside_a_loop(mx):
    net = block_of(
        mx, lambda F, net, x: F.contrib.foreach(lambda a, _: (F.shuffle(a), []), x, [])[0]
    )
    with pytest.raises(ConversionError, match="_foreach with a body where _shuffle has no rule"):
        converted(net, [normal(2, 3)])


SCORES, SHARES, SIGNS = normal(4, 3), np.random.RandomState(0).rand(4, 3), np.sign(normal(3, 4).T)
LOSSES = [
    ("L1Loss()", [SCORES, SHARES, SHARES[:, :1]]),
    ("L2Loss()", [SCORES[:, 0], SHARES[:, 0]]),
    ("L2Loss(batch_axis=1)", [SCORES, SHARES]),
    ("SigmoidBCELoss()", [SCORES, SHARES, SHARES[:, :1], SHARES[:1]]),
    ("SigmoidBCELoss(True)", [SHARES, 1 - SHARES**2]),
    ("SoftmaxCELoss()", [SCORES, np.array([0.0, 2, 1, 2])]),
    ("SoftmaxCELoss(sparse_label=False)", [SCORES, SHARES]),
    ("KLDivLoss(False)", [SCORES, SHARES]),
    ("HuberLoss(0.5)", [SCORES, SHARES]),
    *((f"{name}Loss()", [SCORES, SIGNS]) for name in ("Hinge", "SquaredHinge", "Logistic")),
    ("TripletLoss()", [SCORES, SHARES, SIGNS]),
    ("PoissonNLLLoss(from_logits=False)", [SHARES, SCORES**2]),
    ("CosineEmbeddingLoss()", [SCORES, SHARES, np.array([1.0, -1, -1, 1])]),
    ("CTCLoss()", [normal(3, 4, 4), np.array([[0.0, -1], [1, 1], [2, -1]]), LENGTHS]),
]


@pytest.mark.parametrize(("loss", "inputs"), LOSSES, ids=[name for name, _ in LOSSES])
def test_gluons_losses(mx, loss, inputs):
    block = eval(loss, vars(mx.gluon.loss))
    block.hybridize()  # CosineEmbeddingLoss and CTCLoss fail on arrays that record.
    fixed = {"SoftmaxCELoss()": [1], "CTCLoss()": [1, 2], "CosineEmbeddingLoss()": [2]}
    assert_converts(mx, block, inputs, fixed.get(loss, ()))


def test_an_old_layers_factors_are_those_of_its_weights(mx):
    symbol = mx.sym.FullyConnected(mx.sym.var("data"), num_hidden=2, name="fc")
    graph = json.loads(symbol.tojson())
    graph["nodes"][-1]["attrs"] |= {"weight_lr_mult": "0", "bias_wd_mult": "0", "mirror_stage": "1"}
    del graph["attrs"]  # The version.
    Path("m-symbol.json").write_text(json.dumps(graph))
    assert mx.sym.load("m-symbol.json").attr_dict()["fc_weight"]["__lr_mult__"] == "0"
    mx.nd.save("m.params", {"arg:fc_weight": mx.nd.ones((2, 3)), "arg:fc_bias": mx.nd.ones(2)})
    model = from_mxnet("m-symbol.json", "m.params")
    assert [each.requires_grad for each in model.parameters()] == [False, True]


@pytest.mark.parametrize("cast", ["cast", "amp_cast"])
def test_sixteen_bits_become_float32(mx, cast, caplog):
    import torch

    data = mx.sym.var("data")
    x = getattr(mx.sym, cast)(data, "float16")
    y = mx.sym.broadcast_mul(x, mx.sym.var("gain", dtype="float16"))
    symbol = mx.sym.cast(y, "float32")
    symbol.save("m-symbol.json", remove_amp_cast=False)
    gain = mx.nd.array(normal(1, 3), dtype="float16")
    mx.nd.save("m.params", {"arg:gain": gain})
    model = from_mxnet("m-symbol.json", "m.params", input_shapes=[(4, 3)])
    assert "computed in 16 bits is in float32" in caplog.text
    theirs = mx.nd.CachedOp(symbol)(mx.nd.array(SCORES), gain).asnumpy()
    np.testing.assert_allclose(model(torch.tensor(SCORES).float()).detach(), theirs, atol=5e-3)


@pytest.mark.slow
def test_the_code_exports_and_compiles_for_any_batch(mx):
    import torch

    def run(F, net, x, lengths):
        y = net.cell.unroll(4, x, layout="TNC", merge_outputs=True, valid_length=lengths)[0]
        y = F.SequenceReverse(y, lengths, True)
        scores = F.softmax(F.contrib.interleaved_matmul_selfatt_qk(y, heads=2))
        y = F.contrib.interleaved_matmul_selfatt_valatt(y, scores, heads=2)
        y = F.contrib.foreach(lambda item, _: (F.Flatten(item) * 2, []), y, [])[0]
        return F.softmax(F.SequenceLast(y, lengths, True), lengths.astype("int32"), use_length=True)

    net = block_of(mx, run, cell=mx.gluon.rnn.RNNCell(12))
    model = converted(net, [normal(4, 3, 2), LENGTHS]).model
    example = torch.randn(4, 3, 2), torch.tensor([2.0, 4, 1])
    batch = torch.export.Dim.DYNAMIC
    exported = torch.export.export(model, example, dynamic_shapes=[{1: batch}, {0: batch}])
    other = torch.randn(4, 2, 2), torch.tensor([3.0, 2])
    torch.testing.assert_close(exported.module()(*other), model(*other))
    torch.testing.assert_close(
        torch.compile(model, fullgraph=True, backend="eager")(*other), model(*other)
    )
