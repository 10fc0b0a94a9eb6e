"""The time of a Gluon model's step through PyTorch, against its converted twin trained directly."""

import argparse
import functools
import os

from rounds import TimedBatches, print_ratios, run_rounds

# A batch's shape, the steps that are timed and left out, and the threads.
WORK = {
    "mlp": ((32, 64), 300, 20, 1),
    "resnet18": ((8, 3, 128, 128), 6, 2, 2),
}
parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("model", choices=WORK)
parser.add_argument("--rounds", type=int, default=15)
parser.add_argument("--device", default="cpu")
args = parser.parse_args()
shape, steps, warmup, threads = WORK[args.model]
os.environ["OMP_NUM_THREADS"] = str(threads)  # MXNet reads it once, on import.

import neutral_train_mxnet  # noqa: E402, F401

# isort: split
import mxnet as mx  # noqa: E402
import numpy as np  # noqa: E402

import neutral_train as nt  # noqa: E402
from neutral_train_convert.building import convert  # noqa: E402
from neutral_train_convert.mxnet_graphs.tracing import export  # noqa: E402


def build():
    if args.model == "mlp":
        net, dense = mx.gluon.nn.HybridSequential(), mx.gluon.nn.Dense
        net.add(dense(128, "relu"), dense(128, "relu"), dense(10))
    else:
        net = mx.gluon.model_zoo.vision.resnet18_v1(classes=10)
    net.initialize(mx.init.Xavier())
    net(mx.nd.zeros(shape))
    return net


class Batches:
    """Lets one Trainer serve every round, so that the model is converted only once."""

    def __iter__(self):
        return iter(self.timed)

    def __len__(self):
        return warmup + steps + 1


def contender(model, loss="cross_entropy", optimizer=None, **options):
    optimizer, batches = optimizer or nt.optim.SGD(0.001, momentum=0.9), Batches()
    options |= {"max_epochs": 1, "loss_fn": loss, "work_dir": None}
    trainer = nt.Trainer(model, optimizer, None, batches, **options)

    def train(timed):
        batches.timed = timed
        trainer.train()
        trainer.max_epochs += 1

    return train


def in_mxnet(scores, labels):
    return -mx.nd.pick(mx.nd.log_softmax(scores), labels).mean()


random = np.random.RandomState(0)
data = [(random.randn(*shape).astype("float32"), random.randint(0, 10, shape[0])) for _ in range(8)]
bridged = functools.partial(contender, backend="torch", device=args.device)
net = build()
own = mx.gluon.Trainer(net.collect_params(), "sgd", {"learning_rate": 0.001, "momentum": 0.9})
twin = convert(export(build(), "net", [shape])[0]).model
contenders = {
    "converted, trained directly": contender(twin, device=args.device),
    "a named loss": bridged(build()),
    "a Gluon loss and a gluon.Trainer": bridged(net, mx.gluon.loss.SoftmaxCELoss(), own),
    "a loss in MXNet": bridged(build(), in_mxnet),
    "MXNet itself, hybridized": contender(build(), compile=True),
}
seconds = run_rounds(contenders, lambda: TimedBatches(data, steps, warmup), args.rounds)
print_ratios(seconds, "converted, trained directly")
