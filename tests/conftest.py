import gc
import logging
import os
from typing import NamedTuple

import pytest
from hypothesis import HealthCheck, settings

import neutral_train as nt
import neutral_train_mxnet  # noqa: F401  # Tests import MXNet plainly.
from neutral_train.backend.registry import frameworks
from support import forget_the_seed, kit_for, twins

settings.register_profile(
    "quick",
    max_examples=40,
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=[HealthCheck.function_scoped_fixture, HealthCheck.too_slow],
)
settings.load_profile("quick")


def pytest_addoption(parser):
    parser.addoption(
        "--backends",
        help="comma-separated backends to test (default: all that this Python supports); "
        "one that is named but missing fails",
    )


def backends_under_test(config):
    named = config.getoption("--backends")
    if named is not None:
        return [name for name in named.split(",") if name]
    return [name for name, each in frameworks().items() if not each.unsupported_reason()]


def pytest_terminal_summary(terminalreporter, config):
    reasons = filter(None, (each.unsupported_reason() for each in frameworks().values()))
    for line in (f"Backends tested: {', '.join(backends_under_test(config)) or 'none'}", *reasons):
        terminalreporter.write_line(line)


def pytest_generate_tests(metafunc):
    chosen_by_test = any(
        m.args[0] == "kit" for m in metafunc.definition.iter_markers("parametrize")
    )
    if "kit" in metafunc.fixturenames and not chosen_by_test:
        names = ["torch", "mxnet"]
        params = [pytest.param(name, marks=pytest.mark.needs(name)) for name in names]
        metafunc.parametrize("kit", params, indirect=True)


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(config, items):
    for item in items:  # Ranks are slow to start, so one test process keeps them for all.
        if "pool_of" in getattr(item, "fixturenames", ()):
            item.add_marker(pytest.mark.xdist_group("ranks"))
    chosen = set(backends_under_test(config))
    left_out = {
        item for item in items if any(set(m.args) - chosen for m in item.iter_markers("needs"))
    }
    config.hook.pytest_deselected(items=list(left_out))
    items[:] = [item for item in items if item not in left_out]


@pytest.fixture
def kit(request):
    """Builds the same models and optimizers in the backend under test."""
    return kit_for(request.param)


@pytest.fixture
def numpy_mode():
    """MXNet's, as after `npx.set_np()`."""
    import mxnet as mx

    with mx.util.np_shape(), mx.util.np_array():
        yield


@pytest.fixture(autouse=True, scope="module")
def with_quick_collections():
    """Each Gluon DataLoader collects garbage, and would scan every library imported so far."""
    gc.collect()
    gc.freeze()


@pytest.fixture(autouse=True)
def in_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(autouse=True)
def without_waiting_for_the_disk(monkeypatch):
    """Only a power cut could tell, and the tests write thousands of checkpoints."""
    monkeypatch.setattr(os, "fsync", lambda descriptor: None)


@pytest.fixture(autouse=True)
def without_an_earlier_tests_seed():
    forget_the_seed()


@pytest.fixture
def warnings_logged(caplog):
    """Returns the library's warnings so far."""
    return lambda: [r.getMessage() for r in caplog.records if r.levelno == logging.WARNING]


@pytest.fixture
def trainer_for(kit):
    """Builds a Trainer for a small regression; any argument can be replaced."""

    def build(model=None, optimizer=None, scheduler=None, loader=None, kind=nt.Trainer, **options):
        if not {"max_iters", "max_updates"} & options.keys():
            options.setdefault("max_epochs", 2)
        options.setdefault("loss_fn", "mse")
        return kind(
            kit.mlp() if model is None else model,
            nt.optim.SGD(0.1) if optimizer is None else optimizer,
            scheduler,
            kit.batches() if loader is None else loader,
            **options,
        )

    return build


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
