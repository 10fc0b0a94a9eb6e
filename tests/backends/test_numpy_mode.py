"""MXNet's NumPy mode: checks that both backends pass, run again in it, and what is its own."""

import numpy as np
import pytest

import neutral_train as nt
from neutral_train.errors import UsageError
from neutral_train.testing import BackendConformance
from support import assert_close, assert_same_bits, hook, kit_for, stop_after

pytestmark = [
    pytest.mark.needs("mxnet"),
    pytest.mark.usefixtures("numpy_mode", "kit"),
    pytest.mark.parametrize("kit", ["mxnet_numpy"], indirect=True),
]


@pytest.fixture
def mx():
    import mxnet

    return mxnet


class TestConformance(BackendConformance):
    backend = "mxnet"

    @pytest.mark.slow
    def test_each_optimizer_over_200_steps_of_warmup_and_cosine_with_clipping(self):
        super().test_each_optimizer_over_200_steps_of_warmup_and_cosine_with_clipping()

    def dense(self, weight, bias):
        layer = kit_for("mxnet_numpy").linear(*weight.shape[::-1], weight.dtype.name)
        nt.set_value(layer.weight, weight)
        nt.set_value(layer.bias, bias)
        return layer

    def tanh(self):
        return kit_for("mxnet_numpy").tanh()

    def batch_norm(self, features):
        return kit_for("mxnet_numpy").batch_norm(features, "float64")

    def sequential(self, layers):
        return kit_for("mxnet_numpy").sequential(*layers)


def scaled(mx, kit, noise=0.0):
    """A net with a deferred layer, a parameter with no axis, and perhaps a draw of mx.np's."""

    class Scaled(mx.gluon.HybridBlock):
        def __init__(self):
            super().__init__()
            self.body, self.head = kit.mlp((4, 8, 3), norm=True), mx.gluon.nn.Dense(2)
            self.scale = self.params.get("scale", shape=())
            self.head.initialize(mx.init.Constant(0.25))
            self.scale.initialize()
            nt.set_value(self.scale, 1.5)

        def hybrid_forward(self, F, x, scale):
            y = self.head(self.body(x)) * scale
            return y + F.np.random.normal(0, noise, (2,)) if noise else y

    return Scaled()


@pytest.mark.parametrize("loader", ["list", "ours", "workers", "gluon", "iterator"])
def test_the_users_code_sees_only_numpy_arrays(mx, kit, trainer_for, loader):
    seen, (x, y) = [], kit.data(16)

    class Samples:
        def __len__(self):
            return len(x)

        def __getitem__(self, n):
            assert mx.is_np_array()
            return mx.np.array(x[n]) + mx.np.random.uniform(0, 0.1), y[n]

    class Seeing(mx.metric.EvalMetric):
        def update(self, labels, outputs):
            seen.extend([*labels, *outputs])

    class Own(nt.Trainer):
        def compute_loss(self, batch):
            loss = super().compute_loss(batch)
            seen.extend(batch)
            return loss

    def loss(output, target):
        seen.extend([output, target])
        return ((output - target) ** 2).sum()

    batches = {
        "list": lambda: kit.batches(2),
        "ours": lambda: nt.data.Loader(Samples(), 8),
        "workers": lambda: nt.data.Loader(Samples(), 8, workers=1),
        "gluon": lambda: mx.gluon.data.DataLoader(Samples(), 8),
        "iterator": lambda: mx.io.NDArrayIter(x, y, 6),
    }[loader]()
    model = scaled(mx, kit)
    trainer_for(model, nt.optim.SGD(0.01), loader=batches, loss_fn=loss, kind=Own).train()
    both = mx.metric.CompositeEvalMetric([Seeing("own"), mx.metric.MAE()])
    nt.evaluate(model, batches, metrics={"both": both, "alone": Seeing("alone"), "loss": loss})
    assert {type(each) for each in seen} == {mx.np.ndarray}


def test_a_loss_and_an_input_may_have_no_axis(mx, kit, trainer_for):
    shapes = []

    class Own(nt.Trainer):
        def backward(self, loss):
            shapes.append((type(loss), loss.shape))
            super().backward(loss)

    def weighted(output, target, weight):
        shapes.append((type(weight), weight.shape))
        return ((output - target) ** 2).mean() * weight

    trainer_for(kind=Own, max_iters=1, work_dir=None).train()
    batches = [(*kit.data(), np.array(2.0))]
    trainer_for(loader=batches, loss_fn=weighted, max_iters=1, work_dir=None).train()
    assert shapes == [(mx.np.ndarray, ())] * 2


@pytest.mark.parametrize("compiles", [False, True])
def test_it_equals_a_plain_loop(mx, kit, trainer_for, compiles):
    ours, plain, loss = scaled(mx, kit), scaled(mx, kit), mx.gluon.loss.L2Loss()
    options = {"accumulate": 2, "clip_grad_norm": 0.1, "compile": compiles}
    optimizer = kit.native_sgd(ours, 0.1, 0.9)
    trainer_for(ours, optimizer, loader=kit.batches(2), loss_fn=loss, **options).train()
    plain.collect_params().setattr("grad_req", "add")
    optimizer = kit.native_sgd(plain, 0.1, 0.9)
    for _ in range(2):
        for x, y in kit.batches(2):
            kit.backward(lambda x=x, y=y: loss(plain(kit.array(x)), kit.array(y)).mean() / 2)
        gradients = list(kit.gradients(plain).values())
        norm = sum((each**2).sum() for each in gradients) ** 0.5
        for each in gradients:
            each *= 0.1 / norm
        optimizer.step(1)
        for each in gradients:
            each *= 0
    assert_close(kit.weights(ours), kit.weights(plain), 1e-4)


@pytest.mark.parametrize("is_native", [False, True])
def test_a_run_with_everything_resumes_exactly(mx, kit, trainer_for, is_native):
    def run(work_dir, *hooks):
        nt.set_random_seed(1)
        model = scaled(mx, kit, noise=0.1)
        nt.freeze_module(model.body[0])
        optimizer = kit.native_adam(model, 0.01) if is_native else nt.optim.AdamW(0.01)
        options = {"enable_amp": True, "compile": is_native, "work_dir": work_dir}
        trainer, averages = trainer_for(model, optimizer, **options), []
        ema = nt.hooks.EMAHook(0.5)

        def look(_):
            with ema.averaged():
                averages.append(kit.weights(model))

        trainer.register_hooks([ema, hook(after_train=look), *hooks])
        trainer.train()
        return kit.weights(model), averages[-1]

    whole = run("whole")
    run("parts", stop_after(1))
    for resumed, expected in zip(run("parts"), whole, strict=True):
        assert_same_bits(resumed, expected)


def test_mxnet_loads_what_is_exported_and_a_deferred_net_loads_what_mxnet_saved(mx, kit):
    first, second, third = (scaled(mx, kit) for _ in range(3))
    x = kit.data()[0]
    nt.set_value(first.scale, 3.0)
    expected = nt.predict(first, x)
    nt.export_weights(first, "ours.params")
    assert mx.npx.load("ours.params")["scale"].shape == ()
    second.scale._data = None  # Gluon cannot overwrite an array that has no axis.
    second.load_parameters("ours.params")
    second.save_parameters("theirs.params")
    nt.load_weights(third, "theirs.params")
    for model in (second, third):
        np.testing.assert_array_equal(model(kit.array(x)).asnumpy(), expected)


@pytest.mark.parametrize("compiles", [False, True])
def test_true_gradients(mx, kit, trainer_for, compiles):
    def layers(F, x):
        y = F.np.where(x > 0, F.npx.leaky_relu(x, act_type="selu"), -1)
        return y.std(axis=1) + F.np.concatenate([x, x], axis=1).max(axis=1)

    dense, batch = kit.linear(4, 5, "float64"), kit.data(6, "float64")
    model, before = kit.sequential(dense, mx.gluon.nn.HybridLambda(layers)), kit.weights(dense)
    slopes = []
    for step in 1e-4 * np.eye(5):
        ends = []
        for bias in (before["bias"] + step, before["bias"] - step):
            nt.set_value(dense.bias, bias)
            ends.append(model(kit.array(batch[0])).mean().item())
        slopes.append((ends[0] - ends[1]) / 2e-4)
    nt.set_value(dense.bias, before["bias"])
    options = {"loss_fn": lambda output, _: output.mean(), "max_iters": 1, "compile": compiles}
    trainer_for(model, nt.optim.SGD(1), loader=[batch], **options).train()
    np.testing.assert_allclose(before["bias"] - kit.weights(dense)["bias"], slopes, 1e-4)


@pytest.mark.parametrize("compiles", [False, True])
def test_the_debugging_tools(mx, kit, trainer_for, compiles):
    model = scaled(mx, kit)
    model.hybridize(compiles)
    summary = str(nt.debug.summary(model, (5, 4)))
    assert "5x8" in summary
    assert "Parameters  84, of which 84 are trainable" in summary
    assert "error" not in str(nt.debug.diagnose(trainer_for(model, work_dir=None)))
    root = mx.gluon.nn.HybridLambda(lambda F, x: F.np.sqrt(x))
    with pytest.raises(nt.errors.NonFiniteError, match="'1' \\(HybridLambda"):
        trainer_for(kit.sequential(model, root), compile=compiles).train()


@pytest.mark.needs("torch")
def test_parity_with_a_twin(mx, kit):
    twins, x = kit_for("torch"), kit.data()[0]
    ours = mx.gluon.nn.Sequential()
    ours.add(mx.gluon.nn.Dense(8, "tanh"), kit.dropout(0.5), mx.gluon.nn.Dense(2))
    ours.initialize()
    right, wrong = twins.mlp(dropout=0.5), twins.mlp(dropout=0.5)
    wrong[1] = twins.sigmoid()
    nt.testing.assert_same(ours, right, x)
    nt.parity.record(ours, x, "ours.safetensors")
    assert not nt.parity.compare("ours.safetensors", wrong)
    nt.parity.transfer(right, ours, x)
    np.testing.assert_allclose(nt.predict(ours, x), nt.predict(twins.mlp(), x), atol=1e-6)


def test_a_net_of_the_other_mode_is_refused(mx, kit, trainer_for):
    ours = kit.mlp()
    with mx.util.np_array(False), mx.util.np_shape(False):
        classic = kit_for("mxnet").mlp()
        with pytest.raises(UsageError, match=r"0.weight is an mx.np array.*npx.set_np\(\)"):
            nt.predict(ours, kit.data()[0])
    with pytest.raises(UsageError, match=r"0.weight is an mx.nd array.*before you build"):
        trainer_for(classic).train()
