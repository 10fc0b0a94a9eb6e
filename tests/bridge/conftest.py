import pytest


@pytest.fixture
def mx(caplog):
    import mxnet

    caplog.set_level("INFO")
    return mxnet
