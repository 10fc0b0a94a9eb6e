"""The time of a Gluon step under each trainer, against a hybridized hand-written loop."""

import argparse
import os
from functools import partial

from rounds import TimedBatches, print_ratios, run_rounds

# A batch's shape, the steps that are timed and left out, and the threads.
WORK = {"mlp": ((32, 64), 300, 20, 1), "resnet18": ((8, 3, 128, 128), 4, 2, 2)}
parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("model", choices=WORK)
parser.add_argument("--rounds", type=int, default=15)
args = parser.parse_args()
shape, steps, warmup, threads = WORK[args.model]
os.environ["OMP_NUM_THREADS"] = str(threads)  # MXNet reads it once, on import.

import neutral_train_mxnet  # noqa: E402, F401

# isort: split
import mxnet as mx  # noqa: E402
from mxnet.gluon import nn  # noqa: E402
from mxnet.gluon.contrib.estimator import Estimator  # noqa: E402

import neutral_train as nt  # noqa: E402


class Batches(TimedBatches, mx.gluon.data.DataLoader):  # The Estimator takes no other class.
    def clock(self):
        mx.nd.waitall()  # A loop that reads nothing runs ahead of its work.
        return super().clock()

    def __del__(self):
        """There are no workers to end."""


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


def hand_written(batches, reads_the_loss=False):
    net, loss, trainer = native_parts()
    for inputs, labels in batches:
        with mx.autograd.record():
            losses = loss(net(inputs), labels)
        losses.backward()
        if reads_the_loss:
            losses.asnumpy()
        trainer.step(shape[0])


def gradients_alone(batches):
    """No trainer that checks the gradients before the update can be faster than this."""
    net, loss, _ = native_parts()
    net.hybridize(static_alloc=True, static_shape=True)
    for inputs, labels in batches:
        with mx.autograd.record():
            losses = loss(net(inputs), labels)
        losses.backward()
        mx.nd.waitall()


def estimator(batches):
    net, loss, trainer = native_parts()
    Estimator(net, loss, trainer=trainer, context=mx.cpu()).fit(batches, epochs=1)


def ours(batches):
    options = {"max_epochs": 1, "loss_fn": "cross_entropy", "compile": True}
    nt.Trainer(build(), nt.optim.SGD(0.01, momentum=0.9), None, batches, **options).train()


mx.random.seed(0)
data = [
    (mx.nd.random.normal(shape=shape), mx.nd.random.randint(0, 10, shape[:1]).astype("float32"))
    for _ in range(min(steps, 50))
]
contenders = {"hand-written loop": hand_written, "neutral_train": ours}
if args.model == "mlp":
    contenders["Estimator"] = estimator
    contenders["the loop, reading its loss"] = partial(hand_written, reads_the_loss=True)
    contenders["forward and backward alone, awaited"] = gradients_alone
seconds = run_rounds(contenders, lambda: Batches(data, steps, warmup), args.rounds)
print_ratios(seconds, "hand-written loop")
