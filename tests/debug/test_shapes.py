import numpy as np
import pytest
from hypothesis import assume, given
from hypothesis import strategies as st

import neutral_train as nt
from neutral_train.cli import main
from neutral_train.errors import ShapeError, UsageError
from support import kit_for


def convnet(kit, features=5 * 6 * 6):
    return kit.sequential(kit.conv(3, 5), kit.relu(), kit.flatten(), kit.linear(features, 2))


@pytest.mark.parametrize("given", [(7, 3, 8, 8), np.zeros((7, 3, 8, 8))], ids=["shape", "array"])
def test_summary_lists_shapes_parameters_and_flags(kit, given):
    model = kit.compiled(convnet(kit))
    nt.freeze_module(model[0])
    found = nt.debug.summary(model, given)
    assert [(x.name, x.output_shapes, x.num_params, x.trainable) for x in found.layers] == [
        ("0", [(7, 5, 6, 6)], 140, False),
        ("1", [(7, 5, 6, 6)], 0, False),
        ("2", [(7, 180)], 0, False),
        ("3", [(7, 2)], 362, True),
    ]
    assert (found.output_shapes, found.num_params, found.num_trainable) == ([(7, 2)], 502, 362)
    assert found.layers[0].output_bytes == 7 * 180 * 4 and found.parameter_bytes == 502 * 4
    assert "7x5x6x6" in str(found) and "502, of which 362 are trainable" in str(found)
    assert nt.debug.summary(model[3], (1, 180)).num_params == 362


def test_shared_deferred_and_unused_parameters_count_once(kit):
    def forward(net, inputs):
        return net.late(net.norm(net.twice(net.twice(inputs))))

    layers = {"twice": kit.linear(4, 4), "norm": kit.batch_norm(4), "unused": kit.linear(1, 1)}
    found = nt.debug.summary(kit.module(forward, **layers, late=kit.deferred_linear(3)), (2, 4))
    rows = [("twice", 20), ("twice", 0), ("norm", 8), ("late", 15), ("unused", 2)]
    assert [(layer.name, layer.num_params) for layer in found.layers] == rows
    assert "not called" in str(found)


def test_depth_joins_layers(kit):
    found = nt.debug.summary(kit.sequential(kit.mlp(), kit.linear(2, 3)), (1, 4), depth=1)
    assert [(layer.name, layer.num_params) for layer in found.layers] == [("0", 58), ("1", 9)]


def test_each_mode_has_its_own_outputs(kit):
    def forward(net, inputs):
        return (inputs, net.head(inputs)) if kit.is_training(net) else net.head(inputs)

    model = kit.module(forward, head=kit.linear(4, 2))
    assert nt.debug.infer_shapes(model, (3, 4), mode="train") == [(3, 4), (3, 2)]
    assert nt.debug.infer_shapes(model, (3, 4)) == [(3, 2)]


def test_nothing_is_computed_unless_values_are_needed(kit, warnings_logged):
    model = kit.sequential(kit.conv(3, 5), kit.relu())
    assert nt.debug.infer_shapes(model, (10**4, 3, 10**4, 10**4)) == [(10**4, 5, 9998, 9998)]
    assert not warnings_logged()
    choosy = kit.layer(lambda x: x[:1] if kit.numpy(x).sum() == 0 else x)
    assert nt.debug.infer_shapes(choosy, (3, 4)) == [(1, 4)]
    assert "runs on zeros" in warnings_logged()[0]


def test_a_shape_can_stand_for_indices(kit):
    assert nt.debug.summary(kit.embedding(10, 3), (2, 5)).output_shapes == [(2, 5, 3)]


@pytest.mark.parametrize("as_array", [False, True])
@pytest.mark.parametrize(
    ("shape", "message"),
    [
        ((1, 3, 9, 9), r"layer '0.3' \((Linear|Dense)\) got 1x245, but expects 180 features"),
        ((1, 8, 8, 3), r"layer '0.0' .* got 1x8x8x3, but expects 3 channels on axis 1: move"),
        ((1, 3, 2, 8), r"layer '0.0' .* got 1x3x2x8, but expects a size of at least 3x3"),
        ((3, 8), r"layer '0.0' .* got 3x8, but expects 4 axes"),
    ],
)
def test_a_shape_error_names_the_layer_and_both_shapes(kit, shape, message, as_array):
    with pytest.raises(ShapeError, match=message):
        nt.debug.summary(kit.sequential(convnet(kit)), np.zeros(shape) if as_array else shape)


def test_a_shape_error_between_layers_names_them(kit):
    model = kit.module(lambda net, x: net.a(x) + net.b(x), a=kit.linear(4, 2), b=kit.linear(4, 3))
    with pytest.raises(ShapeError, match="failed after 'a' gave 5x2 and 'b' gave 5x3"):
        nt.debug.infer_shapes(model, (5, 4))


def test_a_shape_error_in_training_names_the_layer_and_keeps_its_type(kit, trainer_for):
    model = kit.compiled(kit.sequential(kit.linear(4, 8), kit.linear(6, 2)))
    with pytest.raises(RuntimeError, match=r"layer '1' .* got 8x8, but expects 6 features"):
        trainer_for(model).train()


@pytest.mark.parametrize("inputs", [(), (1, 4), ((None, 4),), ((0, 4),)])
def test_bad_inputs_are_refused(kit, inputs):
    with pytest.raises(UsageError, match="shape"):
        nt.debug.summary(kit.mlp(), *inputs)


@pytest.mark.needs("mxnet")
@pytest.mark.parametrize("variant", ["", "dcnv2_"])
def test_centernet_resnet50(variant, warnings_logged):
    kit_for("mxnet")
    from gluoncv import model_zoo

    net = model_zoo.get_model(f"center_net_resnet50_v1b_{variant}coco", pretrained_base=False)
    cases = [
        (net.base_network.base_network, "eval", [(1, 2048, 16, 16)]),
        (net.base_network.base_network, "train", [(1, 2048, 16, 16)]),
        (net, "train", [(1, 80, 128, 128), (1, 2, 128, 128), (1, 2, 128, 128)]),
        (net, "eval", [(1, 100), (1, 100), (1, 100, 4)]),
    ]
    for block, mode, expected in cases:
        assert nt.debug.infer_shapes(block, (1, 3, 512, 512), mode=mode) == expected
        assert nt.debug.summary(block, (1, 3, 512, 512), mode=mode).output_shapes == expected
    assert not warnings_logged()


@pytest.mark.needs("mxnet")
def test_the_command_takes_zoo_names_and_blocks(capsys):
    arguments = ["center_net_resnet18_v1b_voc", "--block=base_network.base_network", "1x3x64x96"]
    assert main(["summary", *arguments, "--depth=1"]) == 0
    printed = capsys.readouterr().out
    assert "1x512x2x3" in printed and "11,176,512" in printed  # ResNet-18 without its head.
    assert main(["summary", "centernet_resnet18_v1b_voc"]) == 2
    assert "Did you mean 'center_net_resnet18_v1b_voc'" in capsys.readouterr().err


def test_the_command_takes_a_function_and_reports_a_bad_shape(kit, capsys, tmp_path):
    (tmp_path / "net.py").write_text(f"import support\nbuild = support.kit_for({kit.name!r}).mlp")
    assert main(["summary", "net.py:build", "5,4"]) == 0 and "5x2" in capsys.readouterr().out
    assert main(["summary", "net.py:build", "5x3"]) == 2
    assert "got 5x3, but expects 4 features" in capsys.readouterr().err


@given(*(st.integers(1, most) for most in (20, 5, 4, 3)), st.integers(0, 2), st.booleans())
def test_output_size_agrees_with_the_layers(
    kit, size, kernel, stride, dilation, padding, ceil_mode
):
    padding = min(padding, kernel // 2)
    assume(size + 2 * padding > dilation * (kernel - 1))
    if kit.name == "torch":
        from torch import nn

        conv = nn.Conv1d(1, 1, kernel, stride, padding, dilation)
    else:
        from mxnet.gluon import nn

        conv = nn.Conv1D(1, kernel, stride, padding, dilation)
        conv.initialize()
    pool = getattr(nn, "MaxPool1d", None) or nn.MaxPool1D
    inputs = kit.array(np.zeros((1, 1, size), "float32"))
    assert nt.debug.output_size(size, kernel, stride, padding, dilation) == conv(inputs).shape[2]
    rule = {"ceil_mode": ceil_mode, "keep_padding_window": kit.name == "mxnet"}
    expected = pool(kernel, stride, padding, ceil_mode=ceil_mode)(inputs).shape[2]
    assert nt.debug.output_size(size, kernel, stride, padding, **rule) == expected


def test_output_size_where_the_frameworks_differ_and_where_nothing_fits():
    assert nt.debug.output_size(5, 2, 2, 1, ceil_mode=True) == 3
    assert nt.debug.output_size(5, 2, 2, 1, ceil_mode=True, keep_padding_window=True) == 4
    with pytest.raises(UsageError, match="spans 5 does not fit a length of 4"):
        nt.debug.output_size(4, 3, dilation=2)
