import pytest

from support import kit_for


@pytest.fixture
def mx():
    kit_for("mxnet")
    import mxnet

    return mxnet
