"""A Gluon model on several ranks, through PyTorch."""

import numpy as np
import pytest

import neutral_train as nt
from support import differ, hook
from support.bridge import assert_like_native, batches, mlp, trained
from support.ranks import Ranks

pytestmark = pytest.mark.needs("torch", "mxnet")


def on_ranks(kit):
    rows = [np.concatenate(each) for each in zip(*batches(), strict=True)]
    loader = nt.data.Loader(nt.data.ArrayDataset(*rows), 8 // nt.get_world_size(), shuffle=True)
    net = mlp()
    nt.freeze_module(net[1])
    for parameter in nt.get_trainable_parameters(net) if nt.get_rank() else ():
        nt.set_value(parameter, np.ones(parameter.shape))  # Rank 0's weights count.
    thaw = hook(after_iter=lambda t: t.cur_iter == 3 and setattr(net[1].beta, "grad_req", "write"))
    options = {"accumulate": 2, "clip_grad_norm": 0.3, "hooks": [thaw]}
    return trained(net, "torch" if nt.get_world_size() > 1 else None, data=loader, **options)


def with_statistics(kit):
    from mxnet.gluon import nn

    net = nn.HybridSequential()
    net.add(nn.Dense(5), nn.BatchNorm(), nn.Dropout(0.2), nn.Dense(3))
    net.initialize()
    in_mxnet = lambda x, y: (x**2).mean() * (1 + y.max().asscalar())  # noqa: E731
    return trained(net, "torch", ("adam", {}), batches(count=6), loss_fn=in_mxnet, seed=0)


def test_two_ranks_equal_one_large_native_batch(pool_of):
    ranks, native = Ranks(pool_of("torchrun", 2), "mxnet"), on_ranks(None)
    for own in ranks.run(on_ranks):
        assert_like_native(lambda backend, own=own: own if backend else native, 1e-6)
    assert not differ(*ranks.run(with_statistics))
