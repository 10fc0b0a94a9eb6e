"""What the package declares is what is tested, and what its messages say."""

import platform
import sys
from importlib.metadata import requires

import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name
from packaging.version import Version

from neutral_train.backend.registry import frameworks
from support import ROOT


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


def test_the_oldest_environment_has_exactly_the_lower_bounds():
    def versions(requirements, operator):
        return {
            canonicalize_name(each.name): Version(bound.version)
            for each in requirements
            for bound in each.specifier
            if bound.operator == operator
        }

    there = {"sys_platform": "linux", "python_version": "3.10", "extra": "all"}
    declared = map(Requirement, requires("neutral-train"))
    declared = [each for each in declared if not each.marker or each.marker.evaluate(there)]
    assert all(each.specifier for each in declared)
    lines = (ROOT / "constraints-oldest.txt").read_text().splitlines()
    pins = [Requirement(line) for line in lines if not line.startswith("#")]
    assert versions(pins, "==") == versions(declared, ">=")
