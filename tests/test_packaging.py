"""The extras and the frameworks' own messages agree on where each framework is missing."""

import platform
import sys
from importlib.metadata import requires

import pytest
from packaging.requirements import Requirement

from neutral_train.backend.registry import frameworks


@pytest.mark.parametrize(
    ("system", "sys_platform", "machine", "expected"),
    [
        ("Linux", "linux", "x86_64", {"torch", "mxnet"}),
        ("Darwin", "darwin", "arm64", {"torch"}),
        ("Darwin", "darwin", "x86_64", {"mxnet"}),
        ("Windows", "win32", "AMD64", {"torch"}),
    ],
)
def test_all_installs_what_has_a_wheel_and_the_rest_is_named(
    system, sys_platform, machine, expected, monkeypatch
):
    expected = expected - ({"mxnet"} if sys.version_info >= (3, 13) else set())
    there = {"sys_platform": sys_platform, "platform_machine": machine, "extra": "all"}
    needed = map(Requirement, requires("neutral-train"))
    names = {each.name for each in needed if each.marker and each.marker.evaluate(there)}
    assert names & {"torch", "mxnet"} == expected and ("gluoncv" in names) == ("mxnet" in names)
    monkeypatch.setattr(platform, "system", lambda: system)
    monkeypatch.setattr(platform, "machine", lambda: machine)
    for name in ("torch", "mxnet"):
        monkeypatch.setattr(frameworks()[name], "is_installed", lambda: False)
        assert (frameworks()[name].unsupported_reason() is None) == (name in expected)
