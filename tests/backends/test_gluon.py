import copy
import os

import numpy as np
import pytest

import neutral_train as nt
from neutral_train.errors import UsageError
from support import assert_close, assert_same_bits, differ, hook, kit_for
from support.warm import run_warm

pytestmark = pytest.mark.needs("mxnet")


@pytest.fixture
def gluon_kit():
    return kit_for("mxnet")


def train(net, loader, optimizer=None, hooks=(), **options):
    options = {"max_epochs": 2, "loss_fn": "mse", **options}
    trainer = nt.Trainer(net, optimizer or nt.optim.SGD(0.1), None, loader, **options)
    trainer.register_hooks(hooks)
    trainer.train(auto_resume=False)
    return trainer


@pytest.mark.parametrize("traced_before", [False, True])
@pytest.mark.parametrize("nested", [False, True])
@pytest.mark.parametrize("static", [False, True])
def test_each_phase_gets_its_own_branch(gluon_kit, traced_before, nested, static):
    from mxnet import autograd, gluon

    traces = []

    class Detector(gluon.HybridBlock):
        def __init__(self):
            super().__init__()
            self.head = gluon_kit.deferred_linear(2)

        def hybrid_forward(self, F, x):
            traces.append(autograd.is_training())
            y = self.head(x)
            return (y, y * 2, y * 3) if autograd.is_training() else y

    net = Detector()
    net.hybridize(static_alloc=static, static_shape=static)
    model = gluon_kit.module(lambda self, x: self.net(x), net=net) if nested else net
    x, seen = gluon_kit.array(gluon_kit.data()[0]), []
    if traced_before:
        model(x)

    def loss_fn(outputs, target):
        seen.append(len(outputs))
        return ((outputs[0] + outputs[1] - outputs[2] / 2 - target) ** 2).mean()

    def probe(*_):
        weights = gluon_kit.weights(net.head)
        expected = x.asnumpy() @ weights["weight"].T + weights["bias"]
        np.testing.assert_allclose(model(x).asnumpy(), expected, atol=1e-6)
        seen.append(1)

    traces.clear()
    hooks = [nt.EvalHook(1, probe), hook(after_epoch=probe)]
    train(model, gluon_kit.batches(1), hooks=hooks, loss_fn=loss_fn)
    probe()
    assert seen == [3, 1, 1, 3, 1, 1, 1]
    assert traces == [True, False]  # Once for each mode, not once for each switch.


def test_a_trained_net_still_exports_copies_and_follows_changes(gluon_kit):
    from mxnet import gluon

    net, x = gluon_kit.mlp(), gluon_kit.array(gluon_kit.data()[0])
    train(net, gluon_kit.batches())
    clone = copy.deepcopy(net)
    net.hybridize()
    clone.hybridize()
    expected = net(x).asnumpy()
    net.export("net")
    train(net, gluon_kit.batches())
    imported = gluon.SymbolBlock.imports("net-symbol.json", ["data"], "net-0000.params")
    np.testing.assert_array_equal(imported(x).asnumpy(), expected)
    np.testing.assert_array_equal(clone(x).asnumpy(), expected)
    net.add(gluon_kit.linear(2, 5))
    assert net(x).shape == (24, 5)
    fresh = gluon_kit.mlp()
    train(fresh, gluon_kit.batches())
    train(fresh, gluon_kit.batches())
    train(imported, gluon_kit.batches())
    np.testing.assert_allclose(imported(x).asnumpy(), fresh(x).asnumpy(), atol=1e-6)


def test_batches_in_shared_memory_reach_a_hybridized_net(gluon_kit):
    from gluoncv.data import batchify

    dataset = list(zip(*gluon_kit.data(), strict=True))
    stack = batchify.Tuple(batchify.Stack(), batchify.Stack())
    loader = gluon_kit.native_loader(dataset, 8, batchify_fn=stack)
    assert next(iter(loader))[0].context.device_type == "cpu_shared"
    net, plain = gluon_kit.mlp(), gluon_kit.mlp()
    net.hybridize()
    train(net, loader)
    train(plain, gluon_kit.batches())
    assert_same_bits(gluon_kit.weights(net), gluon_kit.weights(plain))


@pytest.mark.parametrize("native", [False, True])
def test_training_on_another_context_and_with_adding_gradients(gluon_kit, native):
    def weights(grad_req, **options):
        net = gluon_kit.mlp()
        net.collect_params().setattr("grad_req", grad_req)
        optimizer = gluon_kit.native_adam(net, 0.1) if native else nt.optim.Adam(0.1)
        train(net, gluon_kit.batches(), optimizer, **options)
        return gluon_kit.weights(net)

    assert_same_bits(weights("write", device=gluon_kit.other_device), weights("write"))
    assert_same_bits(weights("add"), weights("write"))


def test_an_uninitialised_or_multi_context_net_is_explained(gluon_kit):
    import mxnet as mx

    net = gluon_kit.sequential(mx.gluon.nn.Dense(2))
    with pytest.raises(UsageError, match=r"0\.weight, 0\.bias\. Call net\.initialize"):
        train(net, gluon_kit.batches())
    net.initialize(ctx=[mx.cpu(0), mx.cpu(1)])
    with pytest.raises(UsageError, match="drives one device"):
        train(net, gluon_kit.batches())


def test_keys_that_do_not_fit_the_forward_method_are_named(gluon_kit):
    batches = [{"x": x, "label": y} for x, y in gluon_kit.batches()]
    with pytest.raises(UsageError, match=r"keys \['x', 'label'\], but Net takes \['x', 'y'\]"):
        train(gluon_kit.keyword_module(), batches, loss_fn=None, unpack_batch_dict=True)


@pytest.mark.skipif(not os.path.exists("/proc/self/statm"), reason="reads Linux's /proc")
def test_memory_is_flat_over_2000_steps_with_logging_off():
    script = """
        import numpy as np, neutral_train as nt, support
        kit, pages = support.kit_for("mxnet"), []
        # Each queued step would hold 256 kB of input, and take longer to run than to queue.
        batch = np.ones((256, 256), "float32"), np.ones((256, 2), "float32")
        trainer = nt.Trainer(
            kit.mlp((256, 32, 2)), nt.optim.SGD(1e-3), None, [batch],
            max_iters=2000, loss_fn="mse", log_period=0, checkpoint_period=0,
        )
        def measure(trainer):
            pages.append(int(open("/proc/self/statm").read().split()[1]))
        trainer.register_hook(support.hook(after_iter=measure))
        trainer.train()
        print((max(pages[200:]) - pages[200]) * 4096 / 2**20)
    """
    assert float(run_warm(script)[0].split()[-1]) < 8  # Megabytes.


def test_an_old_data_iterator_trains_and_evaluates_without_its_padding(kit, trainer_for):
    kit_for("mxnet")
    import mxnet as mx

    x, y = kit.data(20)
    batches = [(x[start : start + 8], y[start : start + 8]) for start in (0, 8, 16)]
    old, plain = (
        trainer_for(loader=mx.io.NDArrayIter(x, y, 8)),
        trainer_for(loader=batches, work_dir="b"),
    )
    old.train()
    plain.train()
    assert_same_bits(kit.weights(old.model), kit.weights(plain.model))
    assert nt.evaluate(old.model, old.data_loader, "mse") == nt.evaluate(old.model, batches, "mse")


def test_unfreezing_gives_a_layer_its_own_setting_back(gluon_kit):
    from mxnet import gluon

    norm = gluon.nn.BatchNorm(use_global_stats=True, scale=False, in_channels=4)
    norm.initialize()
    nt.freeze_module(norm)
    nt.unfreeze_module(norm)
    before = gluon_kit.weights(norm)
    train(gluon_kit.sequential(norm, gluon_kit.mlp()), gluon_kit.batches())
    assert [n for n, a in gluon_kit.weights(norm).items() if (a != before[n]).any()] == ["bias"]


def test_a_dataloader_subclass_need_not_call_its_base(gluon_kit):
    import mxnet as mx

    class Own(mx.gluon.data.DataLoader):
        _worker_pool = None

        def __init__(self):
            self.batches = [(mx.nd.ones((2, 3)), mx.nd.ones(2))] * 3

        def __iter__(self):
            return iter(self.batches)

        def __len__(self):
            return 3

    net = mx.gluon.nn.Dense(1)
    net.initialize()
    assert train(net, Own()).cur_iter == 5


@pytest.mark.parametrize(
    "name",
    [
        "resnet18_v1b_custom",
        "resnext101e_64x4d",
        "monodepth2_resnet18_posenet_kitti_mono_640x192",
        "resnet18_v1b_kinetics400",
    ],
)
def test_a_zoo_model_with_an_unusual_builder_is_built_offline(gluon_kit, name):
    import mxnet as mx

    from neutral_train_mxnet.zoo import build

    assert isinstance(build(name), mx.gluon.HybridBlock)


def test_an_update_waits_for_queued_work_that_reads_the_weights(gluon_kit):
    from mxnet import nd

    net, queued, expected = gluon_kit.linear(4, 2), [], []

    def queue_a_slow_read(trainer):
        expected.append(net.weight.data().asnumpy())
        slow = nd.dot(nd.ones((700, 700)), nd.ones((700, 700))).min() * 0
        queued.append(nd.broadcast_add(net.weight.data(), slow))

    train(net, gluon_kit.batches(), hooks=[hook(after_backward=queue_a_slow_read)])
    np.testing.assert_array_equal([each.asnumpy() for each in queued], expected)


def test_unfreezing_keeps_a_layers_own_global_statistics(gluon_kit):
    from mxnet import gluon

    norm = gluon.nn.BatchNorm(use_global_stats=True, in_channels=8)
    norm.initialize()
    net = gluon_kit.sequential(gluon_kit.linear(4, 8), norm, gluon_kit.linear(8, 2))
    nt.unfreeze_module(net)
    train(net, gluon_kit.batches())
    assert not norm.running_mean.data().asnumpy().any()


@pytest.mark.parametrize("native", [False, True])
def test_deferred_layers_that_a_trace_leaves_out_do_no_harm(gluon_kit, native):
    from mxnet import autograd, gluon

    class Net(gluon.HybridBlock):
        def __init__(self):
            super().__init__()
            self.in_training, self.in_evaluation, self.spare = (
                gluon_kit.deferred_linear(2) for _ in range(3)
            )

        def hybrid_forward(self, F, x):
            return self.in_training(x) if autograd.is_training() else self.in_evaluation(x)

    net = Net()
    optimizer = gluon_kit.native_adam(net, 0.1) if native else None
    train(net, gluon_kit.batches(), optimizer, compile=True)
    assert net.in_training.bias.data().asnumpy().all()
    assert nt.predict(net, gluon_kit.data()[0]).shape == (24, 2)
    assert net.spare.weight.shape == (2, 0)


def imported(net):
    from mxnet import gluon, sym

    return gluon.SymbolBlock(net(data := sym.var("data")), data, net.collect_params())


@pytest.mark.parametrize("compile", [False, True])
def test_an_imported_graph_freezes_and_thaws_like_its_layers(gluon_kit, compile):
    def history(wrap):
        body, head = gluon_kit.mlp(norm=True), gluon_kit.linear(2, 2)
        net, ends = gluon_kit.sequential(part := wrap(body), head), []
        for change in (nt.unfreeze_module, nt.freeze_module, nt.freeze_module, nt.unfreeze_module):
            change(part)
            train(net, gluon_kit.batches(), compile=compile)
            ends.append(gluon_kit.weights(gluon_kit.sequential(body, head)))
        return ends

    for ours, expected in zip(history(imported), history(lambda body: body), strict=True):
        assert_close(ours, expected, 1e-5)


def test_mixed_precision_reaches_an_imported_graph(gluon_kit):
    layers, compiled, graph, in_float32 = (gluon_kit.mlp() for _ in range(4))
    train(compiled, gluon_kit.batches(), enable_amp=True, compile=True)
    train(layers, gluon_kit.batches(), enable_amp=True)
    train(imported(graph), gluon_kit.batches(), enable_amp=True)
    train(in_float32, gluon_kit.batches())
    assert_same_bits(gluon_kit.weights(graph), gluon_kit.weights(layers))
    assert_same_bits(gluon_kit.weights(compiled), gluon_kit.weights(layers))
    assert differ(gluon_kit.weights(graph), gluon_kit.weights(in_float32))


@pytest.mark.parametrize("compile", [False, True])
def test_mixed_precision_trains_a_depthwise_layer_after_an_evaluation(gluon_kit, compile):
    from mxnet import gluon

    def trained(evaluate_first):
        layer = gluon.nn.Conv2D(16, 3, groups=16, in_channels=16)
        layer.initialize("ones")
        if evaluate_first:
            nt.evaluate(layer, batches, "mse")
        train(layer, batches, enable_amp=True, compile=compile)
        return gluon_kit.weights(layer)

    batches = [(np.ones((2, 16, 6, 6)), np.ones((2, 16, 4, 4)))]
    assert_same_bits(trained(True), trained(False))


@pytest.mark.parametrize("is_native", [False, True])
def test_a_sparse_embedding_is_refused_with_a_way_out_that_works(is_native):
    from mxnet import gluon, nd

    def train(layer):
        optimizer = gluon.Trainer(layer.collect_params(), "sgd") if is_native else nt.optim.SGD(1)
        batches = [(np.arange(3), np.ones((3, 2)))]
        nt.Trainer(layer, optimizer, None, batches, max_iters=1, loss_fn="mse").train()

    old, new = gluon.contrib.nn.SparseEmbedding(5, 2), gluon.nn.Embedding(5, 2, sparse_grad=True)
    old.initialize()
    table = old.weight._data[0].asnumpy()
    with pytest.raises(UsageError, match=r"nn.Embedding\(..., sparse_grad=True\)"):
        train(old)
    if not is_native:
        gluon.Trainer(old.collect_params(), "sgd")
    old(nd.array([1]))  # Now the parameter itself holds this row alone.
    nt.export_weights(old, "old.safetensors")
    nt.load_weights(new, "old.safetensors")
    np.testing.assert_array_equal(new.weight.data().asnumpy(), table)
    train(new)
    assert (new.weight.data().asnumpy() != table).any(axis=1).tolist() == [1, 1, 1, 0, 0]
