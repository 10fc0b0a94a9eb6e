"""Any Gluon loss works through PyTorch, and the log says where it runs."""

from types import SimpleNamespace

import numpy as np
import pytest

from support import hook
from support.bridge import assert_like_native, batches, mlp, randomised, trained, weights

pytestmark = pytest.mark.needs("torch", "mxnet")

CONVERTED, IN_MXNET = "The loss is converted", "The loss runs in MXNet"


def entropy():
    from mxnet import gluon

    return gluon.loss.SoftmaxCELoss()


@pytest.mark.parametrize(
    ("expression", "said"),
    [
        ("block", CONVERTED),
        ("lambda x, y: {'fit': block(x, y), 'size': 0.1 * x.square().mean(), 'one': 1}", CONVERTED),
        ("lambda x, y: {'loss': (a := block(x, y)) * 2, 'a': a, 'b': x.abs().mean()}", CONVERTED),
        ("lambda x, y: block(x, y) / x.shape[1]", IN_MXNET),
        ("lambda x, y: mx.nd.square(x).mean() * (1 + y.max().asscalar())", IN_MXNET),
        ("lambda x, y: {'loss': (a := block(x, y)) * len(y), 'a': a, 'b': x.norm()}", IN_MXNET),
        ("lambda x, y: block(x, y).mean() + net[0].weight.data().square().sum()", IN_MXNET),
        ("lambda x, y: {'fit': block(x, y), 'count': mx.nd.array([2], dtype='float64')}", IN_MXNET),
    ],
)
def test_it_trains_as_it_does_natively(mx, caplog, expression, said):
    def run(backend):
        net = mlp()
        loss = eval(expression, {"mx": mx, "block": entropy(), "net": net})
        return trained(net, backend, loss_fn=loss, accumulate=2)

    assert_like_native(run)
    assert said in caplog.text and (CONVERTED in caplog.text) != (IN_MXNET in caplog.text)


@pytest.mark.parametrize("holder", ["variable", "attribute", "object", "counter"])
def test_a_weight_that_changes_during_the_run_is_followed(mx, holder):
    def run(backend):
        block, weight, config = entropy(), 1.0, SimpleNamespace(weight=1.0)

        def anneal(trainer):
            nonlocal weight
            if holder != "counter":
                weight = config.weight = block._weight = 1 / (2 + trainer.cur_iter)

        def counting(x, y):
            nonlocal weight
            weight = weight * 0.9
            return block(x, y) * weight

        losses = {
            "variable": lambda x, y: x.square().mean() * weight,
            "attribute": block,
            "object": lambda x, y: x.square().mean() * config.weight,
            "counter": counting,
        }
        return trained(mlp(), backend, loss_fn=losses[holder], hooks=[hook(after_iter=anneal)])

    assert_like_native(run)


def test_a_loss_that_keeps_a_record_sees_only_real_arrays(mx):
    def run(backend):
        seen, block = [], entropy()

        def loss(x, y):
            seen.append(x)
            return block(x, y)

        trained(mlp(), backend, loss_fn=loss)
        return {"outputs": np.stack([x.asnumpy() for x in seen])}

    assert_like_native(run)


@pytest.mark.parametrize("is_traceable", [True, False])
def test_a_loss_with_parameters_of_its_own(mx, caplog, is_traceable):
    class Head(mx.gluon.HybridBlock):
        def __init__(self):
            super().__init__()
            self.dense, self.entropy = mx.gluon.nn.Dense(3), entropy()

        def hybrid_forward(self, F, x, y):
            return self.entropy(self.dense(x), y) * (1 if is_traceable else len(x))

    def run(backend):
        net, head = mlp(), randomised(Head(), np.ones((2, 3)), np.ones(2))
        both = [*net.collect_params().values(), *head.collect_params().values()]
        optimizer = mx.gluon.Trainer(both, "sgd", {"momentum": 0.9})
        return trained(net, backend, optimizer, loss_fn=head) | {
            "head": head.dense.weight.data().asnumpy()
        }

    assert_like_native(run)
    assert (CONVERTED if is_traceable else IN_MXNET) in caplog.text


def test_a_step_fn_may_call_the_model_in_any_way(mx):
    def step(net, batch):
        x, y = batch
        scores = net(x)
        again = net(mx.nd.concat(scores, x[:, :1]))  # Its gradient goes through both calls.
        part = net[0](x).square().mean()
        return {"loss": entropy()(scores + again, y).mean() + part, "hits": scores.max()}

    def run(backend):
        net = mlp()
        net[1]._kwargs["use_global_stats"] = True
        return trained(net, backend, step_fn=step, accumulate=2)

    assert_like_native(run)


@pytest.mark.parametrize("where", ["loss", "step_fn"])
def test_what_is_computed_under_pause_gets_no_gradient_and_keeps_its_statistics(mx, caplog, where):
    def run(backend):
        net, teacher, l2 = mlp(), mlp(), mx.gluon.loss.L2Loss()

        def loss(scores, x):
            with mx.autograd.pause():
                target = teacher(x * 2) + scores * 0.5
            return l2(scores, target)

        def step(net, batch):
            with mx.autograd.pause(train_mode=True):
                target = net(batch[0] * 2)
            return l2(net(batch[0] / 2), target)

        options = {"loss_fn": loss} if where == "loss" else {"step_fn": step}
        found = trained(net, backend, data=[(x, x) for x, _ in batches()], **options)
        return found | {f"teacher {name}": each for name, each in weights(teacher).items()}

    assert_like_native(run)
    assert "in MXNet" not in caplog.text


def test_a_loss_block_that_counts_its_calls(mx):
    class Rising(mx.gluon.HybridBlock):
        def hybrid_forward(self, F, x, y):
            self.seen.append(x)
            return x.square().mean() * len(self.seen) / 10

    def run(backend):
        loss = Rising()
        loss.seen = []
        return trained(mlp(), backend, loss_fn=loss)

    assert_like_native(run)


def test_a_part_that_a_step_fn_runs_in_mxnet_keeps_its_statistics(mx, warnings_logged):
    class Net(mx.gluon.Block):
        def forward(self, x):
            return self.main(x)

    def run(backend, calls_the_model=True):
        net = Net()
        net.main, net.side = mlp(), mlp()

        def step(net, batch):
            scores = net.side(batch[0] * 2)
            return entropy()(scores + (net(batch[0]) if calls_the_model else 0), batch[1])

        return trained(net, backend, step_fn=step)

    assert_like_native(run)
    assert not warnings_logged()
    run("torch", False)
    assert ["All of step_fn has run in MXNet" in each for each in warnings_logged()] == [True]
