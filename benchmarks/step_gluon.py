"""The time of a whole Gluon run under each trainer, against a hybridized loop, for each step."""

import argparse
import os
from functools import partial

from rounds import print_ratios, time_whole_calls

# A batch's shape, the steps and the threads.
WORK = {"mlp": ((32, 64), 3000, 1), "resnet18": ((8, 3, 128, 128), 40, 2)}
parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("model", choices=WORK)
parser.add_argument("--rounds", type=int, default=15)
args = parser.parse_args()
shape, steps, threads = WORK[args.model]
os.environ["OMP_NUM_THREADS"] = str(threads)  # MXNet reads it once, on import.

import neutral_train_mxnet  # noqa: E402, F401

# isort: split
import mxnet as mx  # noqa: E402
from mxnet.gluon import nn  # noqa: E402
from mxnet.gluon.contrib.estimator import Estimator  # noqa: E402

import neutral_train as nt  # noqa: E402


def build():
    if args.model == "mlp":
        net = nn.HybridSequential()
        net.add(nn.Dense(128, "relu"), nn.Dense(128, "relu"), nn.Dense(10))
    else:
        net = mx.gluon.model_zoo.vision.resnet18_v1(classes=10)
    net.initialize(mx.init.Xavier())
    return net


def native_parts():
    net, loss = build(), mx.gluon.loss.SoftmaxCrossEntropyLoss()
    net.hybridize()
    loss.hybridize()
    sgd = {"learning_rate": 0.01, "momentum": 0.9}
    return net, loss, mx.gluon.Trainer(net.collect_params(), "sgd", sgd)


def hand_written(net, loss, trainer):
    for inputs, labels in batches:
        with mx.autograd.record():
            losses = loss(net(inputs), labels)
        losses.backward()
        trainer.step(shape[0])


def estimator():
    net, loss, trainer = native_parts()
    loader = mx.gluon.data.DataLoader(batches, 1, batchify_fn=lambda only: only[0])
    return partial(Estimator(net, loss, trainer=trainer, context=mx.cpu()).fit, loader, epochs=1)


def ours():
    options = {"max_epochs": 1, "loss_fn": "cross_entropy", "compile": True}
    return nt.Trainer(build(), nt.optim.SGD(0.01, momentum=0.9), None, batches, **options).train


mx.random.seed(0)
data = [
    (mx.nd.random.normal(shape=shape), mx.nd.random.randint(0, 10, shape[:1]).astype("float32"))
    for _ in range(min(steps, 50))
]
batches = data * (steps // len(data))
contenders = {"a loop": lambda: partial(hand_written, *native_parts()), "neutral_train": ours}
if args.model == "mlp":
    contenders["Estimator"] = estimator
print_ratios(time_whole_calls(contenders, steps, args.rounds, mx.nd.waitall), "a loop")
