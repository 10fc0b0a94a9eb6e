"""From this folder: python -m pytest test_toynet.py"""

import toynet
import toynet_backend

from neutral_train.backend.registry import register_framework
from neutral_train.testing import BackendConformance

register_framework(toynet_backend.framework)  # An installed backend uses an entry point.


class TestToynet(BackendConformance):
    amp_dtypes = ()

    def dense(self, weight, bias):
        return toynet.Dense(weight, bias)

    def tanh(self):
        return toynet.Tanh()

    def batch_norm(self, features):
        return toynet.Centre(features)

    def sequential(self, layers):
        return toynet.Sequential(layers)
