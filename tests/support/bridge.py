"""Gluon models, and runs of them natively and through PyTorch."""

import numpy as np

import neutral_train as nt

BACKENDS = (None, "torch")


def randomised(net, *inputs, dtype="float64"):
    """The same weights each time, none of them deferred."""
    import mxnet as mx

    net.initialize()
    net(*(mx.nd.array(x) for x in inputs))
    net.cast(dtype)
    random = np.random.RandomState(0)
    for name, parameter in net._collect_params_with_prefix().items():
        if parameter.grad_req != "null":
            shape = parameter.shape
            spread = np.prod(shape[1:]) ** -0.5 if shape[1:] else 0.1
            values = random.randn(*shape) * spread + name.endswith("gamma")
            parameter.set_data(mx.nd.array(values, dtype=dtype))
    return net


def batches(shape=(4,), count=5, size=6, dtype="float64"):
    random = np.random.RandomState(1)
    return [
        (random.randn(size, *shape).astype(dtype), random.randint(0, 3, size)) for _ in range(count)
    ]


def mlp(dtype="float64", dropout=0):
    from mxnet.gluon import nn

    net = nn.HybridSequential()
    net.add(nn.Dense(8), nn.BatchNorm(), nn.Activation("tanh"), nn.Dropout(dropout), nn.Dense(3))
    return randomised(net, np.ones((2, 4)), dtype=dtype)


def weights(net):
    """As Gluon itself shows them."""
    return {name: p.data().asnumpy() for name, p in net._collect_params_with_prefix().items()}


def trainer_for(net, backend, optimizer=None, data=None, hooks=(), schedule=None, **options):
    """An `optimizer` such as ("sgd", {...}) becomes a gluon.Trainer."""
    from mxnet import gluon

    if isinstance(optimizer, tuple):
        optimizer = gluon.Trainer(net.collect_params(), optimizer[0], dict(optimizer[1]))
    loss = {} if "step_fn" in options else {"loss_fn": "cross_entropy"}
    options = {"max_iters": 10, "work_dir": None} | loss | options
    optimizer = optimizer or nt.optim.SGD(0.1, 0.9, weight_decay=0.01)
    trainer = nt.Trainer(net, optimizer, schedule, data or batches(), backend=backend, **options)
    trainer.register_hooks(hooks)
    return trainer


def trained(net, backend, *arguments, **options):
    trainer_for(net, backend, *arguments, **options).train()
    return weights(net)


def assert_like_native(run, tolerance=5e-6):
    """`run(backend)` returns arrays by name."""
    native, ours = map(run, BACKENDS)
    assert native.keys() == ours.keys()
    for name, values in native.items():
        np.testing.assert_allclose(ours[name], values, 0, tolerance, err_msg=name)
    return ours
