import neutral_train_mxnet  # noqa: F401

# isort: split
import mxnet as mx
import numpy as np
from mxnet import autograd, gluon, nd
from mxnet.gluon import nn

from support.kit import BaseKit


class Module(gluon.Block):
    def __init__(self, function, children):
        super().__init__()
        self.function = function
        for name, child in children.items():
            setattr(self, name, child)

    def forward(self, *args):
        return self.function(self, *args)


def torch_name(name):
    return name.replace("gamma", "weight").replace("beta", "bias")


class Kit(BaseKit):
    name = "mxnet"
    other_device = mx.cpu(1)
    dropout = nn.Dropout
    flatten = nn.Flatten
    ops = nd

    def _filled(self, layer, seed, dtype):
        layer.cast(dtype)
        layer.initialize("zeros")
        for offset, parameter in enumerate(layer.params.values()):
            parameter.set_data(self.array(self.initial(parameter.shape, seed + offset, dtype)))
        return layer

    def linear(self, inputs, outputs, dtype="float32", seed=0, bias=True):
        return self._filled(nn.Dense(outputs, in_units=inputs, use_bias=bias), seed, dtype)

    def conv(self, inputs, outputs, dtype="float32", seed=0):
        return self._filled(nn.Conv2D(outputs, 3, in_channels=inputs), seed, dtype)

    def deconv(self, inputs, outputs, dtype="float32", seed=0):
        return self._filled(nn.Conv2DTranspose(outputs, 4, 2, 1, in_channels=inputs), seed, dtype)

    def deferred_linear(self, outputs):
        layer = nn.Dense(outputs)
        layer.initialize()
        return layer

    def batch_norm(self, features, dtype="float32"):
        layer = nn.BatchNorm(in_channels=features)
        layer.cast(dtype)
        layer.initialize()
        return layer

    def deferred_batch_norm(self):
        layer = nn.BatchNorm()
        layer.initialize()
        return layer

    def num_gpus(self):
        return mx.context.num_gpus()

    def tanh(self):
        return nn.Activation("tanh")

    def relu(self):
        return nn.Activation("relu")

    def sequential(self, *layers):
        is_hybrid = all(isinstance(layer, gluon.HybridBlock) for layer in layers)
        net = nn.HybridSequential() if is_hybrid else nn.Sequential()
        net.add(*layers)
        return net

    def module(self, function, **children):
        return Module(function, children)

    def keyword_module(self):
        class Net(gluon.HybridBlock):
            def __init__(self, layer):
                super().__init__()
                self.layer = layer

            def hybrid_forward(self, F, x, y):
                return ((self.layer(x) - y) ** 2).mean()

        net = Net(self.linear(4, 2))
        net.hybridize()
        return net

    def array(self, values):
        values = np.asarray(values)
        return nd.array(values, dtype=values.dtype)

    def is_array(self, value):
        return isinstance(value, nd.NDArray)

    def numpy(self, array):
        return array.asnumpy()

    def device_of(self, array):
        return array.context

    def is_training(self, model):
        return autograd.is_training()

    def is_recording(self):
        return autograd.is_recording()

    def uniform(self):
        return nd.random.uniform().asscalar()

    def _parameters(self, model):
        named = model._collect_params_with_prefix()
        return {torch_name(name): p for name, p in named.items() if p._data is not None}

    def weights(self, model):
        return {name: p.data().asnumpy() for name, p in self._parameters(model).items()}

    def gradients(self, model):
        return {name: p.grad() for name, p in self._parameters(model).items() if p._grad}

    def native_sgd(self, model, lr, momentum=0.0, weight_decay=0.0):
        settings = {"learning_rate": lr, "momentum": momentum, "wd": weight_decay}
        return gluon.Trainer(model.collect_params(), "sgd", settings)

    def native_adam(self, model, lr):
        return gluon.Trainer(model.collect_params(), "adam", {"learning_rate": lr})

    def native_step_schedule(self, optimizer, step_size, gamma):
        return mx.lr_scheduler.FactorScheduler(step_size, gamma)

    def set_rate(self, optimizer, rate):
        optimizer.set_learning_rate(rate)

    def native_loader(self, dataset, batch_size, **options):
        return gluon.data.DataLoader(dataset, batch_size, **options)

    def backward(self, compute):
        with autograd.record():
            loss = compute()
        loss.backward()

    def sigmoid(self):
        return nn.Activation("sigmoid")

    def embedding(self, count, width):
        layer = nn.Embedding(count, width)
        layer.initialize()
        return layer

    def softmax(self, array):
        return array.softmax(axis=1)

    def pick(self, array, labels):
        return nd.pick(array, labels)

    def cross_entropy_loss(self):
        return gluon.loss.SoftmaxCrossEntropyLoss()

    def log_likelihood_loss(self):
        return gluon.loss.SoftmaxCrossEntropyLoss(from_logits=True)

    def compiled(self, model):
        model.hybridize(static_alloc=True)
        return model

    def place(self, layer, device):
        layer.collect_params().reset_ctx(device)
