import pytest

from support.ranks import Pool, Ranks

WAYS = [
    pytest.param(("torch", "torchrun"), marks=pytest.mark.needs("torch")),
    pytest.param(("mxnet", "torchrun"), marks=pytest.mark.needs("torch", "mxnet")),
    pytest.param(("mxnet", "mpiexec"), marks=pytest.mark.needs("mxnet")),
]


@pytest.fixture(scope="session")
def pool_of():
    pools = {}

    def get(*key):
        if key in pools and not pools[key].is_usable:
            pools.pop(key).close()
        if key not in pools:
            pools[key] = Pool(*key)
        return pools[key]

    yield get
    for pool in pools.values():
        pool.close()


@pytest.fixture(params=WAYS, ids="-".join)
def ranks_each_way(request, pool_of):
    backend, launcher = request.param
    return Ranks(pool_of(launcher, 2), backend)


@pytest.fixture(params=WAYS[::2], ids="-".join)
def ranks(request, pool_of):
    """PyTorch under torchrun, and Gluon under mpiexec in an environment without PyTorch."""
    backend, launcher = request.param
    return Ranks(pool_of(launcher, 2), backend)


@pytest.fixture(params=WAYS[::2], ids="-".join)
def three_ranks(request, pool_of):
    """With three, the order of a sum shows in its bits."""
    backend, launcher = request.param
    return Ranks(pool_of(launcher, 3), backend)
