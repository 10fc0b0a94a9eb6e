"""Run with `pytest -m cuda` on a machine with a GPU. MXNet's CPU build is enough."""

import numpy as np
import pytest

import neutral_train as nt
from support import assert_same_bits, differ, hook, stop_after
from support.bridge import assert_like_native, batches, mlp, trained, trainer_for

pytestmark = [pytest.mark.cuda, pytest.mark.needs("torch", "mxnet")]


@pytest.fixture(autouse=True)
def needs_a_gpu():
    import torch

    if not torch.cuda.is_available():
        pytest.skip("torch sees no GPU")


@pytest.mark.parametrize(
    "optimizer", [nt.optim.AdamW(0.01, eps=1e-5), *((k, {"wd": 0.1}) for k in ("nag", "adam"))]
)
@pytest.mark.parametrize("loss", ["named", "converted", "in MXNet"])
def test_it_ends_where_mxnet_does_on_the_cpu(optimizer, loss):
    import mxnet as mx

    block = mx.gluon.loss.SoftmaxCELoss()
    losses = {"named": "cross_entropy", "converted": block}

    def run(backend):
        net, device = mlp(), "cuda" if backend else "cpu"
        clip = hook(after_iter=lambda _: net[4].bias.set_data(net[4].bias.data().clip(0, 1)))
        options = {"loss_fn": losses.get(loss, lambda x, y: block(x, y) / len(x)), "device": device}
        trainer = trainer_for(net, backend, optimizer, hooks=[clip], accumulate=2, **options)
        trainer.train()
        assert device in str(trainer.device)
        return {"scores": nt.predict(net, batches()[0][0])}

    assert_like_native(run)


@pytest.mark.parametrize("amp_dtype", ["float16", "bfloat16"])
def test_mixed_precision_with_dropout_resumes_to_the_bit(amp_dtype):
    def run(folder, *hooks, **options):
        options |= {"device": "cuda", "seed": 0, "work_dir": folder, "max_iters": 20}
        return trained(
            mlp("float32", 0.2), "torch", ("sgd", {"momentum": 0.9}), None, hooks, **options
        )

    mixed = {"enable_amp": True, "amp_dtype": amp_dtype}
    whole, _ = run("whole", **mixed), run("parts", stop_after(9), **mixed)
    assert_same_bits(run("parts", **mixed), whole)
    assert differ(whole, run("exact")) and all(np.isfinite(each).all() for each in whole.values())
