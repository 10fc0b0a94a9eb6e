from typing import NamedTuple

import pytest

from support import kit_for, twins


class Sides(NamedTuple):
    a: str
    b: str

    @property
    def kits(self):
        return kit_for(self.a), kit_for(self.b)

    def twins(self, family, mistake=None, seed=0):
        """The first model, its port, and an input."""
        first, second = twins.parts_of(self.a), twins.parts_of(self.b)
        return family(first), family(second, mistake), twins.example_for(family, seed)


BOTH = pytest.mark.needs("torch", "mxnet")


@pytest.fixture(
    params=[pytest.param(p, marks=BOTH) for p in (("mxnet", "torch"), ("torch", "mxnet"))],
    ids="-to-".join,
)
def sides(request):
    return Sides(*request.param)
