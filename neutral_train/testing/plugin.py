"""The pytest plugin. It loads no framework, nor a backend's package, until its fixture is used."""

from importlib.metadata import entry_points

import pytest

from neutral_train.backend import registry


class BackendName(str):
    """ "torch" or "mxnet", with that framework imported."""

    @property
    def name(self) -> str:
        return str(self)


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.getgroup("neutral_train").addoption(
        "--require-backends",
        action="store_true",
        help="fail, rather than skip, a test whose backend is not installed",
    )


@pytest.fixture(params=sorted(entry_points(group=registry.ENTRY_POINT_GROUP).names, reverse=True))
def backend(request: pytest.FixtureRequest) -> BackendName:
    """Runs the test once for each backend, and gives its name."""
    reason = registry.unavailable_reason(registry.frameworks()[request.param])
    if reason and not request.config.getoption("require_backends"):
        pytest.skip(reason)
    registry.get_backend(request.param)
    return BackendName(request.param)
