"""The code that is written: its blocks, its names and its folds."""

import sys

import numpy as np
import pytest

pytestmark = [pytest.mark.needs("torch", "mxnet"), pytest.mark.filterwarnings("ignore:Parameter")]

IMAGES = np.random.RandomState(0).randn(2, 3, 8, 8).astype("float32")


def live(mx, net, *inputs):
    """Convert a block, and hold the result to the block itself in both modes."""
    import torch

    from neutral_train_convert.building import convert
    from neutral_train_convert.helpers.checking import flattened
    from neutral_train_convert.mxnet_graphs.tracing import export

    def arrays(output):
        if isinstance(output, (list, tuple)):
            return [array for each in output for array in arrays(each)]
        return [output.asnumpy()]

    net.initialize(mx.init.Xavier())
    converted = convert(export(net, "net", [x.shape for x in inputs])[0])
    for training in (False, True):
        with mx.autograd.record(train_mode=training):
            theirs = arrays(net(*map(mx.nd.array, inputs)))
        ours = flattened(converted.model.train(training)(*map(torch.tensor, inputs)))
        for own, other in zip(ours, theirs, strict=True):
            close = {"atol": 1e-4, "rtol": 1e-4, "err_msg": converted.source.code}
            np.testing.assert_allclose(own.detach(), other, **close)
    return converted


def exported(symbol, **shapes):
    from neutral_train_convert.export import Export

    sizes, _, states = symbol.infer_shape(**shapes)
    names = [*symbol.list_arguments(), *symbol.list_auxiliary_states()]
    random = np.random.RandomState(0)
    weights = {
        name: random.uniform(0.1, 0.5, size).astype("float32")
        for name, size in zip(names, [*sizes, *states], strict=True)
        if name not in shapes
    }
    ranks = {name: len(shape) for name, shape in shapes.items()}
    return Export("graph", {"both": symbol.tojson()}, weights, list(shapes), ranks)


def verified(symbol, **shapes):
    from neutral_train_convert.conversion import convert_and_verify

    conversion = convert_and_verify(exported(symbol, **shapes), list(shapes.values()))
    assert conversion.verification
    return conversion.converted


@pytest.fixture
def detector(mx):
    nn = mx.gluon.nn

    class Unit(nn.HybridBlock):
        def __init__(self, channels, gain):
            super().__init__()
            self.conv, self.norm, self.gain = nn.Conv2D(channels, 3, 1, 1), nn.BatchNorm(), gain

        def hybrid_forward(self, F, x):
            return F.relu(x + self.norm(self.conv(x)) * self.gain)

    class Anchors(nn.HybridBlock):
        def __init__(self):
            super().__init__()
            self.grid = self.params.get_constant("grid", np.arange(400).reshape(1, 1, 10, 10, 4))

        def hybrid_forward(self, F, x, grid):
            return F.slice_like(grid, x * 0, axes=(2, 3)).reshape((1, -1)).reshape((1, -1, 4))

    class Detector(nn.HybridBlock):
        def __init__(self):
            super().__init__()
            self.body, self.heads = nn.HybridSequential(), nn.HybridSequential()
            self.body.add(nn.Conv2D(4, 3, 2), nn.Activation("relu"), Unit(4, 0.5))
            self.body.add(nn.Conv2D(6, 1), Unit(6, 2))
            self.heads.add(nn.Conv2D(5, 1), nn.Conv2D(4, 1))
            self.anchor_generator = Anchors()

        def hybrid_forward(self, F, x):
            features = self.body(x)
            logits = self.heads[0](features).reshape((0, 5, -1)).transpose((0, 2, 1))
            offsets = self.heads[1](features).reshape((0, 4, -1)).transpose((0, 2, 1))
            anchors = self.anchor_generator(features)
            if mx.autograd.is_training():
                return logits, offsets, anchors
            chances, boxes = logits.softmax(), F.broadcast_add(offsets, anchors)
            rows = [F.concat(chances.slice_axis(-1, n, n + 1), boxes, dim=-1) for n in range(5)]
            kept = F.contrib.box_nms(F.concat(*rows, dim=1), score_index=0, coord_start=1)
            scores, corners = kept.slice_axis(-1, 0, 1), kept.slice_axis(-1, 1, 5)
            return scores, corners

    mx.random.seed(0)
    return Detector()


def test_a_live_block_keeps_its_structure_and_its_names(mx, detector):
    from torch import nn

    converted = live(mx, detector, IMAGES)
    model, code = converted.model, converted.source.code
    assert (type(model.body), type(model.heads)) == (nn.Sequential, nn.ModuleList)
    assert type(model.body[2]) is type(model.body[4]) and type(model.body[2]).__name__ == "Unit"
    pairs = converted.weight_map().pairs
    assert len(pairs) == 21
    for old, new in pairs.items():
        assert old.replace("gamma", "weight").replace("beta", "bias") == new
    forward, decode = code.partition("class Model")[2].split("def decode")
    assert "features = self.body(x)" in forward and "return logits, offsets, anchors" in forward
    assert "for n in range(5)" in decode and "return scores, corners" in decode
    assert "* 0\n" not in code and "reshape(1, -1)" not in code


def test_the_trace_leaves_no_mark_on_the_block(mx, detector):
    live(mx, detector, IMAGES)
    assert not detector._forward_hooks and not detector.body[0]._forward_pre_hooks
    assert "origin" not in mx.sym.Group(detector(mx.sym.var("data"))).tojson()


@pytest.mark.parametrize("training", [True, False])
def test_it_can_be_exported_and_compiled(mx, detector, training):
    import torch

    model, x = live(mx, detector, IMAGES).model.train(training), torch.tensor(IMAGES)
    compiled = torch.compile(model, backend="eager", fullgraph=True)
    for other in (torch.export.export(model, (x,)).module(), compiled):
        torch.testing.assert_close(other(x + 1), model(x + 1))


def test_blocks_that_are_shared_or_called_in_different_ways(mx):
    nn = mx.gluon.nn

    class Optional(nn.HybridBlock):
        def __init__(self):
            super().__init__()
            self.first, self.second = nn.Dense(4), nn.Dense(4)

        def hybrid_forward(self, F, x, other=None):
            return self.first(x) if other is None else self.second(x) * other

    class Noisy(nn.HybridBlock):
        def hybrid_forward(self, F, x, label):
            return F.tanh(x) + label if mx.autograd.is_training() else F.sin(x) * 2

    class Net(nn.HybridBlock):
        def __init__(self):
            super().__init__()
            norm = nn.BatchNorm()
            self.left, self.right = nn.HybridSequential(), nn.HybridSequential()
            self.left.add(nn.Dense(4), norm)
            self.right.add(norm, nn.Dense(4, "tanh"))
            self.optional, self.noisy = Optional(), Noisy()

        def hybrid_forward(self, F, x, label):
            x = self.right(self.right(self.noisy(self.left(x), label)))
            return self.optional(self.optional(x), x)

    rows = np.random.RandomState(0).randn(2, 16, 4).astype("float32")
    converted = live(mx, Net(), *rows)
    model, code = converted.model, converted.source.code
    assert model.left[-1] is model.right[0] and code.count("self.right(") == 2 * 2  # Each mode.
    assert "self.optional.second(" in code
    assert "label: torch.Tensor | None = None" in code


@pytest.mark.parametrize(
    "name", ["decode", "training", "class", "F", "torch", "Model", "box_nms", "0", "猫", "a\n'b"]
)
def test_the_names_of_blocks_classes_and_variables_collide_with_nothing(mx, detector, name):
    def hybrid_forward(self, F, x):
        value = x * 2
        return self._children[name](x + value) if self._children else F.relu(value) - value

    code = hybrid_forward.__code__
    renamed = tuple(name if each == "value" else each for each in code.co_varnames)
    hybrid_forward.__code__ = code.replace(co_varnames=renamed) if name != "F" else code
    kind = type(name, (mx.gluon.HybridBlock,), {"hybrid_forward": hybrid_forward})
    odd = kind(prefix="odd_")
    odd.register_child(kind(prefix="inner_"), name)
    detector.body.add(odd)
    detector.register_child(detector.anchor_generator, name)
    del detector._children["anchor_generator"]
    assert live(mx, detector, IMAGES).source.code.isascii()


def test_an_export_takes_its_blocks_from_prefixes_and_repeats(mx):
    def unit(x, name=None):
        x = mx.sym.Convolution(x, num_filter=3, kernel=(1, 1), name=name)
        return mx.sym.relu(mx.sym.BatchNorm(x, fix_gamma=False, name=name and f"{name}_bn"))

    x = mx.sym.var("data")
    for _ in range(3):
        x = unit(x)
    for stage in ("stage1", "stage2"):
        x = x + unit(unit(x, f"{stage}_squeeze"), f"{stage}_expand")
    for _ in range(2):
        x = x * unit(x)
    rows = mx.sym.contrib.box_nms(x.reshape((0, -1, 6)), id_index=0)
    parts = [rows.slice_axis(2, begin, end) for begin, end in ((0, 1), (1, 2), (2, 6))]
    converted = verified(mx.sym.Group(parts), data=(2, 3, 4, 4))
    kinds = {name: type(each).__name__ for name, each in converted.model.named_children()}
    assert list(kinds.values()) == ["Sequential", "Stage", "Stage", "GatedBlock", "GatedBlock"]
    assert converted.weight_map().pairs["stage2_expand_bn_gamma"] == "stage2.expand.1.weight"
    assert "return ids, scores, boxes" in converted.source.code


@pytest.mark.parametrize(
    ("expression", "written"),
    [
        ("slice_like(a, b * 0, axes=(1,))", "a.narrow(1, 0, b.shape[1])"),
        ("ones_like(zeros_like(ones_like(a))) + b", "torch.ones_like(a) + b"),
        ("where(b > 0, a, ones_like(a) * -1)", "torch.where(b > 0, a, -1)"),
        ("a.reshape((0, -1, 2)).reshape((0, 2, -1)), b", "a.reshape(a.shape[0], 2, -1)"),
        ("a.transpose((1, 2, 0)).transpose((2, 0, 1)) * 1 - concat(b, dim=0)", "return a - b"),
        # These differ for NaN, infinity or -0.0, or in a length, and stay.
        ("a * 0 + b", "a * 0 + b"),
        ("1 / (a + 0) + b", "1 / (a + 0)"),
        ("slice_like(b, a * 0) + a * 0", "a * 0"),
        ("a.reshape((-1, 2)).reshape((0, 1, -1)), b", "reshape(-1, 2)"),
    ],
)
def test_folds_change_no_value(mx, expression, written):
    import torch

    from neutral_train_convert.building import convert

    a = np.array([[np.nan, np.inf, -np.inf, -0.0], [1, -2, 0, 3]], "float32")[..., None]
    values = {"a": a, "b": a[::-1].copy()}

    def outputs(module, make):
        scope = {**vars(module), **{name: make(name) for name in values}}
        return eval(f"[{expression}]", scope)

    symbol = mx.sym.Group(outputs(mx.sym, mx.sym.var))
    converted = convert(exported(symbol, a=a.shape, b=a.shape))
    assert written in converted.source.code
    ours = converted.model(*map(torch.tensor, values.values()))
    theirs = outputs(mx.nd, lambda name: mx.nd.array(values[name]))
    for own, other in zip(ours if isinstance(ours, tuple) else [ours], theirs, strict=True):
        np.testing.assert_array_equal(own, other.asnumpy(), strict=True)


def test_writing_is_linear_and_leaves_the_program_as_it_was(mx):
    from neutral_train_convert.translate import translate
    from neutral_train_convert.writing.source import write_source

    def calls(count):
        x, taps = mx.sym.var("data"), []
        for n in range(count):
            y = mx.sym.FullyConnected(x * 1, num_hidden=2, name=f"unit{n // 3}_fc{n % 3}")
            taps.append(x := x + mx.sym.Dropout(y))
        export = exported(mx.sym.concat(*taps), data=(1, 2))
        program, events = translate(export), []
        before = [each.expression for each in program.statements]
        sys.setprofile(lambda *_: events.append(None))
        try:
            write_source(program, export)
        finally:
            sys.setprofile(None)
        assert [each.expression for each in program.statements] == before
        return len(events)

    assert calls(240) < 9 * calls(30)
