from support import mxnet_kit

# isort: split
import mxnet as mx
import numpy as np


class Kit(mxnet_kit.Kit):
    """Gluon after `npx.set_np()`, which the `numpy_mode` fixture calls."""

    ops = mx.np

    def array(self, values):
        values = np.asarray(values)
        return mx.np.array(values, dtype=values.dtype)

    def is_array(self, value):
        return isinstance(value, mx.np.ndarray)

    def device_of(self, array):
        return array.ctx

    def uniform(self):
        return mx.np.random.uniform().item()

    def softmax(self, array):
        return mx.npx.softmax(array, axis=1)

    def pick(self, array, labels):
        return mx.npx.pick(array, labels)
