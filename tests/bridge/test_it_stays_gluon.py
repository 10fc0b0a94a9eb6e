"""To the user, a block that PyTorch trains is still their Gluon model."""

import copy
import gc
import pickle
import weakref
from types import ModuleType

import numpy as np
import pytest

import neutral_train as nt
from neutral_train.errors import ConversionError, NonFiniteError, UsageError
from support import assert_same_bits, differ, hook, stop_after, tensorboard_points
from support.bridge import (
    assert_like_native,
    batches,
    mlp,
    trained,
    trainer_for,
    weights,
)

pytestmark = pytest.mark.needs("torch", "mxnet")


@pytest.fixture
def copies(monkeypatch):
    """Counts the arrays that go from PyTorch to MXNet."""
    from neutral_train_convert.bridge import weights

    made, real = [], weights.from_numpy
    monkeypatch.setattr(weights, "from_numpy", lambda *args: made.append(1) or real(*args))
    return made


def test_hooks_read_weights_and_gradients(mx):
    def run(backend):
        net, seen = mlp(), {}
        kept, kept_gradient = net[0].weight.data(), net[0].weight.grad()

        def look(trainer):
            step = trainer.cur_iter
            seen[f"kept {step}"], seen[f"kept gradient {step}"] = kept.copy(), kept_gradient.copy()
            seen[f"gradient {step}"] = net[4].weight.grad().copy()
            seen[f"output {step}"] = net(mx.nd.ones((2, 4), dtype="float64"))
            seen[f"copy {step}"] = copy.deepcopy(net)(mx.nd.ones((2, 4), dtype="float64"))

        trained(net, backend, ("sgd", {}), hooks=[hook(after_iter=look)], max_iters=4)
        return {name: array.asnumpy() for name, array in seen.items()}

    assert_like_native(run)


def test_hooks_set_weights_and_gradients_and_freeze(mx):
    def run(backend):
        net = mlp()
        kept = net[4].bias.data()

        def change(trainer):
            kept[:] = kept * 0.5
            net[4].weight.set_data(net[4].weight.data().clip(-0.3, 0.3))
            if trainer.cur_iter == 1:
                net[0].weight.grad_req = "null"
                net[1].running_mean.data()[:] = 1
            if trainer.cur_iter == 3:
                nt.freeze_module(net[1])
            if trainer.cur_iter == 5:
                nt.unfreeze_module(net)
                net[2]._act_type = "sigmoid"

        def reverse(trainer):
            net[4].weight.grad()[:] *= -0.5

        return trained(net, backend, hooks=[hook(after_iter=change, after_backward=reverse)])

    assert_like_native(run)


@pytest.mark.parametrize("grad_req", ["write", "add"])
@pytest.mark.parametrize("differentiates", [False, True])
def test_a_hook_may_make_a_pass_of_its_own(mx, grad_req, differentiates):
    def run(backend):
        net, seen = mlp(), {}
        net.collect_params().setattr("grad_req", grad_req)
        head = mx.gluon.Trainer(net[4].collect_params(), "sgd", {"learning_rate": 0.1})

        def again(trainer):
            with mx.autograd.record():
                loss = net[4](mx.nd.ones((2, 8), dtype="float64")).square()
            differentiates and loss.backward()
            seen[f"head {trainer.cur_iter}"] = net[4].weight.grad().asnumpy()
            if grad_req == "write":  # No optimizer clears this one.
                seen[f"base {trainer.cur_iter}"] = net[0].weight.grad().asnumpy()
            pickle.dumps(net[4].weight)

        return trained(net, backend, head, hooks=[hook(after_backward=again)]) | seen

    assert_like_native(run)


@pytest.mark.parametrize(
    "place", ["Config.scale", "Net.scale", "module.scale", "net.scales[0]", "scale"]
)
def test_a_setting_is_followed_wherever_it_is_kept(mx, place):
    code = f"""
class Config:
    scale = 1

class Net(mx.gluon.Block):
    scale = 1

    def factor(self):
        return Config.scale * self.scale * module.scale * float(self.scales[0]) * scale

    def forward(self, batch):
        return (self.body(batch["x"]) * self.factor()).square().mean()

def change(trainer):
    global scale
    {place} = 0.5

net, scale, module.scale = Net(), 1, 1
net.body, net.scales = mlp(), np.ones(2)
"""

    def run(backend):
        exec(code, scope := {**globals(), "mx": mx, "module": ModuleType("config")})
        data = [{"x": x, "files": [f"{n}.jpg"]} for n, (x, _) in enumerate(batches(count=1))]
        hooks = [hook(after_iter=scope["change"])]
        return trained(scope["net"], backend, data=data, loss_fn=None, hooks=hooks, max_iters=3)

    assert_like_native(run)


def test_text_in_a_batch_costs_no_conversion(mx, caplog):
    class Net(mx.gluon.Block):
        def forward(self, batch):
            return self.body(batch["x"]).square().mean()

    net = Net()
    net.body = mlp()
    caplog.set_level("INFO")
    data = [{"x": x, "file": f"{n}.jpg"} for n, (x, _) in enumerate(batches())]
    trained(net, "torch", data=data, loss_fn=None)
    assert caplog.text.count("Converting") == 1


def test_steps_evaluations_and_saves_copy_nothing(mx, copies, monkeypatch):
    net, counts = mlp(), []
    scores = lambda: nt.evaluate(net, batches(), ["accuracy", mx.metric.Accuracy(name="own")])  # noqa: E731
    hooks = [nt.EMAHook(0.5), nt.EvalHook(4, scores), nt.BestCheckpointHook("own", "max")]
    hooks.append(hook(after_iter=lambda t: counts.append(len(copies))))
    trainer = trainer_for(net, "torch", hooks=hooks, work_dir="run", checkpoint_period=2)
    trainer.train()
    assert counts[1] == counts[-1] and trainer.model is net
    expected = nt.predict(copy.deepcopy(net), batches()[0][0])
    monkeypatch.setattr(mx.nd, "FullyConnected", None)  # MXNet could not run it now.
    np.testing.assert_allclose(nt.predict(net, batches()[0][0]), expected, 1e-9)


def test_an_evaluation_sees_the_averages_and_the_best_weights_come_back(mx):
    def run(backend):
        net, seen = mlp(), {}

        def score():
            seen[f"{len(seen)}"] = net[0].weight.data().asnumpy()
            return nt.evaluate(net, batches(), {"score": lambda x, y: mx.nd.abs(x).mean()})

        best = nt.BestCheckpointHook("score", "max", restore=True)
        hooks = [nt.EMAHook(0.5), nt.EvalHook(3, score), best]
        return trained(net, backend, hooks=hooks, work_dir=str(backend)) | seen

    assert_like_native(run)


def test_after_a_failure_the_block_has_the_last_good_update_and_the_layer_is_named():
    def run(backend):
        net, data = mlp(), batches()
        data[3][0][0] = 1e308
        with pytest.raises(NonFiniteError, match=r"the layer '[01]'"):
            trained(net, backend, data=data)
        return weights(net)

    assert_like_native(run)


def test_afterwards_it_is_a_plain_block(mx):
    def run(backend):
        net = mlp()
        trainer = trainer_for(net, backend)
        trainer.train()
        optimizer = mx.gluon.Trainer(net.collect_params(), "sgd")
        with mx.autograd.record():
            loss = net(mx.nd.array(batches()[0][0], dtype="float64")).square().sum()
        loss.backward()
        optimizer.step(1)
        trainer.max_iters = 12
        trainer.train()
        tensor = weakref.ref(trainer.run_state.model.state()["0.weight"]) if backend else None
        del trainer
        gc.collect()
        assert tensor is None or tensor() is None
        assert b"torch" not in pickle.dumps(net[0].weight)
        return weights(net)

    assert_like_native(run)


@pytest.mark.parametrize("optimizer", [nt.optim.AdamW(0.01, eps=1e-5), ("nag", {"momentum": 0.9})])
@pytest.mark.parametrize("order", [(None, "torch"), ("torch", None)])
def test_a_stopped_run_continues_the_other_way(mx, optimizer, order, warnings_logged):
    class Keeping(nt.HookBase):
        kept = mx.nd.ones(2)

        def state_dict(self):
            return {"kept": self.kept}

        def load_state_dict(self, state):
            self.kept = state["kept"].asnumpy()

    def run(backend, folder, *more):
        net, ema = mlp(), nt.EMAHook(0.8)
        trained(net, backend, optimizer, hooks=[ema, Keeping(), *more], work_dir=folder)
        with ema.averaged():
            averages = {f"average of {name}": each for name, each in weights(net).items()}
        return weights(net) | averages

    whole = run(None, "whole")
    assert differ(run(order[0], "parts", stop_after(3)), whole)
    assert nt.read_checkpoint("parts").weights.keys() == weights(mlp()).keys()
    starts = []
    rest = run(order[1], "parts", hook(before_train=lambda t: starts.append(t.start_iter)))
    assert_like_native(lambda backend: rest if backend else whole)
    assert starts == [4] and not warnings_logged()


@pytest.mark.parametrize("optimizer", [nt.optim.Adam(0.01), ("adam", {})])
def test_a_run_with_dropout_follows_mxnets_seed_and_resumes_to_the_bit(mx, optimizer):
    def run(folder, *hooks, seed=1):
        net = mlp("float32", dropout=0.5)
        mx.random.seed(seed)
        return trained(net, "torch", optimizer, hooks=hooks, work_dir=folder, accumulate=2)

    whole, _ = run("whole"), run("parts", stop_after(3))
    assert_same_bits(run("parts"), whole)
    assert differ(run("other", seed=2), whole)


def test_the_debugging_tools():
    def run(backend):
        net, watch = mlp(), nt.debug.WatchHook("4", period=5, histograms=False)
        trainer = trainer_for(net, backend, hooks=[watch], work_dir=f"{backend}")
        losses = nt.debug.find_lr(trainer, max_lr=0.1, num_updates=10).losses
        assert "fails" not in str(nt.debug.diagnose(trainer, overfit_steps=0))
        trainer.train()
        points = tensorboard_points(f"{backend}/tb_logs").items()
        watched = {tag: np.array(values) for tag, values in points if "/4" in tag}
        assert {tag.partition("_")[0] for tag in watched} == {"output", "parameter", "gradient"}
        return weights(net) | watched | {"losses": losses}

    assert_like_native(run)


def test_a_module_checkpoint(mx):
    import neutral_train_mxnet

    scores = mx.sym.FullyConnected(mx.sym.BatchNorm(mx.sym.var("data")), num_hidden=3)
    module = mx.mod.Module(mx.sym.SoftmaxOutput(scores, name="softmax"))
    module.bind([("data", (6, 4))], [("softmax_label", (6,))])
    module.init_params()
    module.save_checkpoint("old", 0)

    def run(backend):
        net = neutral_train_mxnet.load_symbol("old-symbol.json")
        trainer = trainer_for(net, backend, nt.optim.SGD(0.1))
        trainer.train()
        with pytest.raises(UsageError, match="probabilities"):
            nt.evaluate(net, batches(), "cross_entropy")
        return weights(net)

    assert_like_native(run, 1e-5)
    net = mx.gluon.SymbolBlock.imports(
        "old-symbol.json", ["data", "softmax_label"], "old-0000.params"
    )
    with pytest.raises(ConversionError, match="load_symbol"):
        trained(net, "torch", data=[((x, y * 1.0), y) for x, y in batches()])


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("x = F.contrib.quadratic(x, a=1)", "_contrib_quadratic"),
        ("x = x * x.shape[1]", "Net cannot be traced"),
        ("self.code = x", "Net.code"),
        ("x = x * np.random.rand()", "draws random numbers in Python"),
    ],
)
def test_what_cannot_be_converted_is_refused_before_any_step(mx, line, words):
    scope = {"np": np}
    exec(f"def hybrid_forward(self, F, x):\n    {line}\n    return self.body(x)", scope)
    net = type("Net", (mx.gluon.HybridBlock,), {"hybrid_forward": scope["hybrid_forward"]})()
    net.body = mlp()
    before = weights(net)
    with pytest.raises(ConversionError, match=words):
        trained(net, "torch")
    assert_same_bits(weights(net), before)


def test_other_refusals(mx):
    import torch

    net = mlp()
    handle = net[1].register_forward_hook(lambda *_: None)
    with pytest.raises(ConversionError, match="1 has a forward hook"):
        trained(net, "torch")
    handle.detach()
    trainer = trainer_for(net, "torch")
    trainer.train_one_iter = lambda: trainer.model[0](trainer.next_batch()[0])
    with pytest.raises(ConversionError, match="step_fn"):
        trainer.train()
    with pytest.raises(UsageError, match="enable_amp"):
        trainer_for(mlp("float16"), "torch")
    with pytest.raises(UsageError, match="PyTorch model cannot be trained by MXNet"):
        trainer_for(torch.nn.Linear(4, 3), "mxnet")
    with pytest.raises(UsageError, match="torch"):
        trainer_for(net, "pytorch")


def test_a_gpu_that_only_pytorch_has_names_the_argument(mx, monkeypatch):
    import torch

    monkeypatch.setattr(mx.context, "num_gpus", lambda: 0)
    for count in (0, 1):
        monkeypatch.setattr(torch.cuda, "device_count", lambda count=count: count)
        with pytest.raises(UsageError, match="sees 0 GPUs") as raised:
            trainer_for(mlp(), None, device="cuda:0")
        assert ('backend="torch"' in str(raised.value)) == bool(count)


VIEWS = {
    "row": lambda array: array[0],
    "rows": lambda array: array[1:],
    "reshaped": lambda array: array.reshape(-1)[2:5],
    "detached": lambda array: array.detach(),
    "numpy": lambda array: array.as_np_ndarray(),
}


@pytest.mark.parametrize("view_of", VIEWS.values(), ids=VIEWS)
@pytest.mark.parametrize("taken_at", [-1, 3])
@pytest.mark.parametrize("part", ["data", "grad"])
def test_a_kept_view_stays_current_and_can_be_written(view_of, taken_at, part):
    def run(backend):
        net, kept, seen = mlp(), [], []

        def use(trainer):
            if (trainer.cur_iter if trainer else -1) == taken_at:
                kept.append(view_of(getattr(net[4].weight, part)()))
            for view in kept if trainer else ():
                seen.append(view.asnumpy())
                view *= 0.5

        use(None)
        found = trained(net, backend, hooks=[hook(after_backward=use)])
        return found | {"seen": np.stack(seen)}

    assert_like_native(run)


def test_a_view_from_before_the_bridge_was_imported_is_found(mx):
    def run(backend):
        net = mlp()
        view = net[4].weight.data()[0]
        vars(view.handle).clear()
        return trained(net, backend, hooks=[hook(after_iter=lambda _: view.__setitem__(..., 0))])

    assert not assert_like_native(run)["4.weight"][0].any()


def test_a_view_that_is_gone_costs_no_more_copies():
    net, lent = mlp(), []

    def look(trainer):
        if trainer.cur_iter == 2:
            net[4].weight.data()[0].asnumpy()
        lent.append(trainer.run_state.model.weights.links[net[4].weight].data.is_out)

    trained(net, "torch", hooks=[hook(after_iter=look)])
    assert lent[2] and not any(lent[3:])
