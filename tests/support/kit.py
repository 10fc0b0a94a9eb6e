import numpy as np


class BaseKit:
    """The same models, with the same weights, in either framework.

    `weights` reads them with the framework's own calls, under PyTorch's names.
    """

    def initial(self, shape, seed, dtype):
        fan_in = np.prod(shape[1:]) if len(shape) > 1 else 16
        return (np.random.RandomState(seed).randn(*shape) / np.sqrt(fan_in)).astype(dtype)

    def mlp(self, sizes=(4, 8, 2), dtype="float32", norm=False, dropout=0.0):
        inputs, hidden, outputs = sizes
        layers = [self.linear(inputs, hidden, dtype, seed=0, bias=not norm)]
        layers += [self.batch_norm(hidden, dtype)] if norm else []
        layers += [self.tanh()]
        layers += [self.dropout(dropout)] if dropout else []
        return self.sequential(*layers, self.linear(hidden, outputs, dtype, seed=2))

    def data(self, count=24, dtype="float32", seed=5):
        generator = np.random.RandomState(seed)
        inputs = generator.randn(count, 4)
        return inputs.astype(dtype), np.sin(inputs @ generator.randn(4, 2)).astype(dtype)

    def batches(self, count=3, size=8, dtype="float32"):
        inputs, targets = self.data(count * size, dtype)
        return list(zip(np.split(inputs, count), np.split(targets, count), strict=True))

    def layer(self, function):
        """A layer without parameters."""
        return self.module(lambda _, *inputs: function(*inputs))
